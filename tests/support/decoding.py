"""Running a decoder without the engine, and transformers beside it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch

from replique.inference.execution.cache import BlockLayout, Cache
from replique.inference.models.config import read_model_spec
from replique.inference.models.decoder import StepAdapters
from replique.inference.models.group import SingleRank
from replique.inference.models.loading import load_decoder
from replique.inference.models.lora import LoraSlots
from replique.inference.models.peft_files import read_adapter
from replique.kernels.layout import TokenLayout
from tests.support import gpu

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2}
"""On `errors`, against transformers in fp32."""


def make_kernels(device, dtype):
    if device == "cpu":
        from replique.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, 1)
    return gpu.kernels(dtype)


def load(folder, dtype="auto", device="cpu", group=None, dummy=False, kv_cache_dtype="auto"):
    spec = read_model_spec(folder, dtype, kv_cache_dtype=kv_cache_dtype)
    kernels = make_kernels(device, spec.dtype)
    return load_decoder(
        spec,
        folder,
        kernels,
        group or SingleRank(),
        max_model_len=512,
        dummy=dummy,
        progress=False,
    )


def random_tokens(count=70, vocab_size=512):
    return np.random.default_rng(0).integers(vocab_size, size=count).tolist()


class Conversation:
    """One sequence and its KV cache."""

    def __init__(self, decoder):
        layout = BlockLayout.of(decoder.spec.cache_specs(decoder.group.size), decoder.kernels)
        self.decoder = decoder
        blocks = layout.blocks_for(512)
        self.block_table = self._indices([list(range(blocks))])
        scales = decoder.cache_scales
        self.cache = Cache(layout, blocks, decoder.kernels, self.block_table, scales).layers
        self.length = 0

    def feed(self, tokens, rows=None):
        """The logits after each of `tokens`, or after those at `rows`."""
        return self.decoder.logits(self.hidden(tokens, rows)).cpu()

    def hidden(self, tokens, rows=None):
        count, start = len(tokens), self.length
        self.length += count
        layout = TokenLayout(
            slots=self._indices([0] * count),
            positions=self._indices(range(start, self.length)),
            page_table=self.block_table,
            single_rows=int(count == 1),
            chunks=np.int32([] if count == 1 else [0, count, 0, start]).reshape(-1, 4),
            spans=self._indices(
                [[0, 0, start // 16 * 16, start, self.length, self.length // 16 * 16]]
            ),
        )
        kept = rows and self._indices(rows)
        return self.decoder.forward(self._indices(tokens), layout, self.cache, kept)

    def _indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.decoder.kernels.device)


class WithAdapter:
    """A decoder whose rows all have the adapter, in the second of two slots."""

    def __init__(self, decoder, folder):
        self._decoder, self._slots = decoder, LoraSlots(decoder, adapters=2, rank=24)
        adapter = read_adapter(folder, decoder.spec, max_rank=24)
        self._slots.put(2, adapter.ranks, adapter.values)

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def forward(self, token_ids, *arguments):
        adapters = StepAdapters(self._slots.stacks, torch.full_like(token_ids, 2))
        return self._decoder.forward(token_ids, *arguments, adapters)


def logits_of(decoder, tokens):
    """At every position: a prefill, then two steps of decoding."""
    conversation = Conversation(decoder)
    return torch.cat(
        [conversation.feed(part) for part in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    )


def greedy(decoder, prompt, count):
    conversation, output = Conversation(decoder), []
    while len(output) < count:
        output.append(int(conversation.feed(output[-1:] or prompt)[-1].argmax()))
    return output


def transformers_logits(folder, tokens):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0]


def errors(logits, expected):
    """Each position's RMS difference, as a share of the spread of its logits."""
    return (logits - expected).square().mean(1).sqrt() / expected.std(1)


def assert_close(logits, expected, dtype):
    """In 16 bits, rounding may swap two nearly tied experts, so a few positions may stray.

    There the tolerance holds at the median position, and three times it at nine in ten.
    transformers' own bf16 reaches 0.03 and 0.10 on these tests.
    """
    error, tolerance = errors(logits, expected), TOLERANCES[dtype]
    assert logits.isfinite().all()
    if dtype == "float32":
        assert error.max() < tolerance, error.max()
    else:
        assert error.median() < tolerance, error.median()
        assert error.quantile(0.9) < 3 * tolerance, error.quantile(0.9)


def edit_tensors(folder, name, change):
    """Replace a tensor of a single-file checkpoint by `change(tensor)`, or drop it for None."""
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    safetensors.torch.save_file(tensors, path)


@dataclass
class _ThreadRank:
    rank: int
    size: int
    parts: list
    barrier: threading.Barrier

    def gather(self, x):
        self.parts[self.rank] = x
        self.barrier.wait()
        assert {part.shape for part in self.parts} == {x.shape}
        whole = torch.cat(self.parts, dim=1)
        self.barrier.wait()
        return whole


def logits_on_ranks(size, folder, tokens, **options):
    """Each rank's logits, with threads for ranks."""
    parts, barrier = [None] * size, threading.Barrier(size)
    groups = [_ThreadRank(rank, size, parts, barrier) for rank in range(size)]

    def run(decoder):
        try:
            return logits_of(decoder, tokens)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, [load(folder, group=group, **options) for group in groups]))
