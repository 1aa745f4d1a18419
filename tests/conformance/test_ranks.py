def test_every_prompt_logprob_has_its_rank(client):
    def positions(top):
        body = {"prompt": [504, 29106, 43634, 288, 260], "max_tokens": 1, "prompt_logprobs": top}
        return client.whole("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]

    own_ranks = []
    for alone, among_many in zip(positions(0), positions(128), strict=True):
        ((token, entry),) = alone.items()
        likelier = sum(each["logprob"] > entry["logprob"] for each in among_many.values())
        assert entry["rank"] == among_many[token]["rank"]
        assert entry["rank"] == likelier + 1 or entry["rank"] > likelier == 128
        own_ranks.append(entry["rank"])
    assert min(own_ranks) < 128 < max(own_ranks)
