"""The drift and load experiments through the `openai` client, against any running server.

python -m tests.support.experiments URL [--tokens 1024] [--copies 100] [--rounds 1]
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import openai

THREADS = 8
CHAT = [
    {"role": "system", "content": "You are a patient teacher of Japanese."},
    {"role": "user", "content": "「猫の手も借りたい」はどういう意味ですか？"},
    {"role": "assistant", "content": "とても忙しい、という意味です。It means being very busy."},
    {"role": "user", "content": "なるほど。Give me five more sayings, and the story behind each."},
]
TOPICS = ["tides", "bread", "chess", "volcanoes", "月見", "prime numbers", "jazz", "bees"]
PENALISED = {"temperature": 0, "extra_body": {"top_k": 1, "repetition_penalty": 1.1}}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "extra_body": {}}


class Asker:
    """Gives each reply as its text and the bits of its logprobs."""

    def __init__(self, url, tokens):
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, timeout=900)
        self._model = self._client.models.list().data[0].id
        self._tokens = tokens

    def __call__(self, messages, extra_body, **options):
        (choice,) = self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            max_tokens=self._tokens,
            logprobs=True,
            top_logprobs=2,
            extra_body={"min_tokens": self._tokens, **extra_body},
            **options,
        ).choices
        entries = choice.logprobs.content
        assert len(entries) == self._tokens
        bits = [
            (e.token, e.logprob.hex()) for entry in entries for e in (entry, *entry.top_logprobs)
        ]
        return choice.message.content, tuple(bits)


def distinct_replies_to_one_chat(url, tokens, copies, rounds):
    ask, replies = Asker(url, tokens), []
    for _ in range(rounds):
        with ThreadPoolExecutor(THREADS) as threads:
            replies += threads.map(lambda _: ask(CHAT, {}, temperature=0), range(copies))
    return set(replies)


def prompts_changed_by_load(url, tokens, options, prompts=8, copies=2):
    """Send prompts of many lengths among each other, with a cold cache, and then alone."""
    ask, rng = Asker(url, tokens), random.Random(0)
    texts = [f"Tell me about {topic}." + " Be thorough." * rng.randrange(20) for topic in TOPICS]
    texts = texts[:prompts]

    def ask_about(text):
        return ask([{"role": "user", "content": text}], **options)

    crowd = rng.sample(texts * copies, len(texts) * copies)
    with ThreadPoolExecutor(THREADS) as threads:
        loaded = list(threads.map(ask_about, crowd))
    alone = {text: ask_about(text) for text in texts}
    assert len(set(alone.values())) == len(texts), "different prompts got the same logprobs"
    return {text for text, reply in zip(crowd, loaded, strict=True) if reply != alone[text]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=8)
    arguments = parser.parse_args()
    url, tokens = arguments.url, arguments.tokens
    replies = distinct_replies_to_one_chat(url, tokens, arguments.copies, arguments.rounds)
    print(f"distinct replies to one chat: {len(replies)}", flush=True)
    failed = len(replies) != 1
    for name, options in (("penalised", PENALISED), ("sampled", SAMPLED)):
        changed = prompts_changed_by_load(url, tokens, options, arguments.prompts)
        print(f"{name} prompts changed by load: {len(changed)} of {arguments.prompts}", flush=True)
        failed |= bool(changed)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
