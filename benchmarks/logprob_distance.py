"""How far the logprobs of sampled tokens are from transformers' own forward pass.

python -m benchmarks.logprob_distance [MODEL]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from replique import Engine

TOPICS = ("tides", "bread", "prime numbers", "the violin")
DTYPES = ("bfloat16", "float32")


def rollouts(model: str, device: str, dtype: str, tokens: int) -> list[dict]:
    sampling = {"temperature": 1, "seed": 0, "max_new_tokens": tokens, "ignore_eos": True}
    with Engine(
        model, device=device, dtype=dtype, max_model_len=4096, kv_cache_tokens=4096
    ) as engine:
        prompts = [f"A short essay on {topic}.\n\n" for topic in TOPICS]
        return engine.generate(prompts, sampling, return_logprob=True, return_prompt_token_ids=True)


@torch.no_grad()
def distances(trainer: torch.nn.Module, result: dict) -> torch.Tensor:
    outputs = torch.tensor(result["output_ids"])
    inputs = torch.tensor([result["prompt_token_ids"] + result["output_ids"][:-1]])
    logits = trainer(inputs.to(trainer.device), logits_to_keep=len(outputs)).logits[0].float().cpu()
    ours = torch.tensor([entry[0] for entry in result["meta_info"]["output_token_logprobs"]])
    return (logits.log_softmax(-1).gather(1, outputs[:, None])[:, 0] - ours).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    settings = parser.parse_args()
    sampled = {
        each: rollouts(settings.model, settings.device, each, settings.tokens) for each in DTYPES
    }
    print("| Replique | transformers | mean | largest |\n|---|---|---|---|")
    for ours, theirs in (("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float32")):
        trainer = AutoModelForCausalLM.from_pretrained(settings.model, dtype=theirs)
        found = torch.cat([distances(trainer.to(settings.device), each) for each in sampled[ours]])
        print(f"| {ours} | {theirs} | {found.mean():.2g} | {found.max():.2g} |")


if __name__ == "__main__":
    main()
