"""GRPO on sums, in a run that repeats bit for bit.

    python examples/grpo.py
    python examples/grpo.py --max-num-seqs 3 --max-num-batched-tokens 32 --other-requests 2

Both print the same rollouts, rewards and final weights. docs/training.md says why.
"""

import argparse
import hashlib
import json
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from replique import Engine

CLIP = 0.2


class Rollout(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    text: str
    reward: float


def reward(text: str, answer: int) -> float:
    """For ending on the right number, and soon."""
    return float(re.findall(r"\d+", text)[-1:] == [str(answer)]) - len(text) / 200


def sample_group(
    engine: Engine, tokenizer: Any, questions: random.Random, settings: argparse.Namespace
) -> list[Rollout]:
    a, b = questions.randint(1, 9), questions.randint(1, 9)
    chat = [{"role": "user", "content": f"What is {a} + {b}?"}]
    prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # With the filters off, these are samples of the very policy that the trainer differentiates.
    sampling = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    sampling |= {"n": settings.group_size, "max_new_tokens": settings.max_new_tokens}
    sampling["seed"] = questions.getrandbits(53)
    results = engine.generate(None, sampling, prompt_ids, return_logprob=True, use_tqdm=False)
    return [
        Rollout(
            prompt_ids,
            result["output_ids"],
            [entry[0] for entry in result["meta_info"]["output_token_logprobs"]],
            result["text"],
            reward(result["text"], a + b),
        )
        for result in results
    ]


def group_loss(model: Any, group: list[Rollout]) -> torch.Tensor:
    """PPO's clipped objective, with each reward's distance from the group's as its advantage."""

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    rewards = torch.tensor([each.reward for each in group])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    outputs = padded([each.output_ids for each in group])
    is_token = padded([[1.0] * len(each.output_ids) for each in group])
    inputs = padded([each.prompt_ids + each.output_ids for each in group])[:, :-1]
    logits = model(inputs, logits_to_keep=outputs.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(2, outputs[..., None])[..., 0]
    ratios = (logprobs - padded([each.logprobs for each in group])).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gains * is_token).sum() / is_token.sum()


@contextmanager
def other_requests(engine: Engine, count: int) -> Iterator[None]:
    """Traffic that has nothing to do with the run, and goes on across its updates."""
    stop = threading.Event()

    def send() -> None:
        while not stop.wait(random.random()):
            sampling = {"max_new_tokens": random.randint(1, 20)}
            engine.generate("Once upon a time" * random.randint(1, 8), sampling)

    threads = [threading.Thread(target=send) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def train(engine: Engine, settings: argparse.Namespace) -> None:
    torch.set_num_threads(settings.trainer_threads)  # torch's sums follow its thread count.
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate)
    questions = random.Random(settings.seed)

    for step in range(settings.steps):
        groups = [
            sample_group(engine, tokenizer, questions, settings) for _ in range(settings.groups)
        ]
        for rollout in (each for group in groups for each in group):
            record = {"step": step, "fingerprint": engine.fingerprint, **rollout._asdict()}
            del record["prompt_ids"]
            print(json.dumps(record), flush=True)
        for group in groups:
            (group_loss(model, group) / len(groups)).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights_from_tensor(
            (name, weight.to(torch.bfloat16)) for name, weight in model.named_parameters()
        )

    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    print(json.dumps({"weights": digest.hexdigest(), "fingerprint": engine.fingerprint}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    run = {"seed": 0, "steps": 4, "groups": 2, "group-size": 4, "max-new-tokens": 16}
    run["trainer-threads"] = 2
    serving = {"max-num-seqs": 64, "max-num-batched-tokens": 512, "other-requests": 0}
    for title, defaults in (("these change the run", run), ("these do not", serving)):
        flags = parser.add_argument_group(title)
        for name, default in defaults.items():
            flags.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()

    with (
        Engine(
            settings.model,
            device="cpu",
            dtype="bfloat16",
            max_model_len=4096,
            kv_cache_tokens=4096,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
        ) as engine,
        other_requests(engine, settings.other_requests),
    ):
        train(engine, settings)


if __name__ == "__main__":
    main()
