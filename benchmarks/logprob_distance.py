"""How far the logprobs of sampled tokens are from transformers' own forward pass.

python -m benchmarks.logprob_distance [MODEL] [--fp8-cache]
"""

import argparse
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from replique import Engine

TOPICS = ("tides", "bread", "prime numbers", "the violin")
DTYPES = ("bfloat16", "float32")
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 1, "use_tqdm": False}


class Scores(NamedTuple):
    """For each sampled token of all rollouts."""

    logprobs: torch.Tensor
    likeliest: torch.Tensor

    @classmethod
    def of(cls, results: list[dict], side: str, tokens: int) -> "Scores":
        def last(key: str) -> list:
            return [entry for each in results for entry in each["meta_info"][key][-tokens:]]

        logprobs = [entry[0] for entry in last(f"{side}_token_logprobs")]
        likeliest = [top[0][1] for top in last(f"{side}_top_logprobs")]
        return cls(torch.tensor(logprobs), torch.tensor(likeliest))


def start(settings: argparse.Namespace, **options: str) -> Engine:
    sizes = {"max_model_len": 4096, "kv_cache_tokens": 4096 * len(TOPICS)}
    return Engine(settings.model, device=settings.device, **sizes, **options)


def sample(settings: argparse.Namespace, **options: str) -> tuple[list[list[int]], Scores]:
    """Each prompt with its reply, and the scores that came with the replies."""
    sampling = {"temperature": 1, "seed": 0, "max_new_tokens": settings.tokens, "ignore_eos": True}
    prompts = [f"A short essay on {topic}.\n\n" for topic in TOPICS]
    with start(settings, **options) as engine:
        results = engine.generate(prompts, sampling, return_prompt_token_ids=True, **LOGPROBS)
    texts = [each["prompt_token_ids"] + each["output_ids"] for each in results]
    return texts, Scores.of(results, "output", settings.tokens)


def score(settings: argparse.Namespace, texts: list[list[int]], dtype: str) -> Scores:
    with start(settings, dtype=dtype) as engine:
        results = engine.generate(
            None, {"max_new_tokens": 0}, texts, logprob_start_len=0, **LOGPROBS
        )
    return Scores.of(results, "input", settings.tokens)


@torch.no_grad()
def score_in_transformers(
    settings: argparse.Namespace, texts: list[list[int]], dtype: str
) -> Scores:
    trainer = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype).to(settings.device)
    inputs = (torch.tensor([text[:-1]], device=settings.device) for text in texts)
    logits = torch.cat([trainer(each, logits_to_keep=settings.tokens).logits[0] for each in inputs])
    logprobs = logits.float().cpu().log_softmax(-1)
    sampled = torch.tensor([text[-settings.tokens :] for text in texts]).view(-1, 1)
    return Scores(logprobs.gather(1, sampled)[:, 0], logprobs.argmax(1))


def report(names: str, ours: Scores, theirs: Scores) -> None:
    distances = (ours.logprobs - theirs.logprobs).abs()
    agreement = (ours.likeliest == theirs.likeliest).float().mean()
    print(f"| {names} | {distances.mean():.2g} | {distances.max():.2g} | {agreement:.1%} |")


def compare_dtypes(settings: argparse.Namespace) -> None:
    sampled = {each: sample(settings, dtype=each) for each in DTYPES}
    print("| Replique | transformers | mean | largest | same top token |\n|---|---|---|---|---|")
    for ours, theirs in (("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float32")):
        texts, scores = sampled[ours]
        report(f"{ours} | {theirs}", scores, score_in_transformers(settings, texts, theirs))


def compare_caches(settings: argparse.Namespace) -> None:
    texts, fp8 = sample(settings, dtype="bfloat16", kv_cache_dtype="fp8")
    plain, exact = (
        score(settings, texts, "bfloat16"),
        score_in_transformers(settings, texts, "float32"),
    )
    print("| cache | reference | mean | largest | same top token |\n|---|---|---|---|---|")
    report("FP8 | the bf16 cache", fp8, plain)
    report("FP8 | transformers in fp32", fp8, exact)
    report("bf16 | transformers in fp32", plain, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--fp8-cache", action="store_true", help="compare caches, not dtypes")
    settings = parser.parse_args()
    (compare_caches if settings.fp8_cache else compare_dtypes)(settings)


if __name__ == "__main__":
    main()
