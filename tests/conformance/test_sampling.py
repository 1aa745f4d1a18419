def test_prompts_of_one_request_sample_independently(client):
    prompts = [f"Trial {trial}: I rolled a die and got the number " for trial in range(10, 42)]
    body = {"prompt": prompts, "max_tokens": 1, "temperature": 1, "seed": 1}
    rolls = [choice["text"] for choice in client.whole("/v1/completions", body)["choices"]]
    assert len(rolls) == len(prompts)
    assert max(map(rolls.count, rolls)) < 24, rolls
