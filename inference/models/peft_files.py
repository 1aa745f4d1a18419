"""Reading a PEFT adapter's folder into the host's memory, checked against the model."""

import hashlib
import json
import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.errors import Setting, StartupError
from replique.inference.models.files import read_file
from replique.inference.models.hashing import FLOATS, hash_tensor
from replique.inference.models.layers.attention import Attention
from replique.inference.models.lora import adaptable_linears, split_matrices
from replique.inference.models.peft_config import MERGE, PeftConfig, unwrapped
from replique.inference.models.spec import ModelSpec
from replique.runtime.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json

_PEFT_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")

logger = logging.getLogger(__name__)


class MissingFilesError(StartupError):
    """On a shared file system, they may yet appear."""


@dataclass(frozen=True, slots=True, eq=False)
class AdapterWeights:
    digest: str
    """Of the stored matrices and their scales. No name, path or other option is part of it."""
    ranks: dict[str, int]
    """By the name of each adapted `Linear`."""
    values: Tensor
    """Their matrices in that order and in the model's dtype, as `split_matrices` takes them."""


class _Module(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float


def read_adapter(folder: Path, model: ModelSpec, max_rank: int) -> AdapterWeights:
    """Nothing refers to the files afterwards. A refusal is a `StartupError`."""
    _check_files(folder)
    config = PeftConfig(read_json(folder / ADAPTER_CONFIG))
    shapes = {each.name: each.shape for each in adaptable_linears(model)}
    modules = {}
    for name, (stored, matrices) in sorted(_find_modules(folder, config, model).items()):
        if name not in shapes:
            raise StartupError(f"The adapter changes {stored:.200}, {_why_not(name)}.")
        a, b = _check_matrices(stored, matrices, shapes[name], config.rank(stored), max_rank)
        modules[name] = _Module(a, b, config.scale(stored))
    if not modules:
        raise StartupError(
            f"{folder / ADAPTER_WEIGHTS} has no weights for any layer of the text model that "
            "target_modules names; save the adapter again."
        )
    if not any(each.scale for each in modules.values()):  # verl's model merger writes this.
        raise StartupError(
            f"lora_alpha in {ADAPTER_CONFIG} is 0, so the adapter would change nothing; set it to "
            "the value that it was trained with."
        )
    return _gather(modules, shapes, model.dtype)


def _check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise MissingFilesError(
            f"{folder} is not a folder on this machine; give the one that holds {ADAPTER_CONFIG}. "
            "A hub id is downloaded only at the start."
        )
    if not (folder / ADAPTER_CONFIG).is_file():
        # PEFT saves an adapter that has a name in a folder of that name.
        inner = min(folder.glob(f"*/{ADAPTER_CONFIG}"), default=None)
        right = f"that has one, such as {inner.parent}" if inner else "that PEFT wrote"
        raise MissingFilesError(f"{folder} has no {ADAPTER_CONFIG}; give a folder {right}.")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        pickled = ", and a pickle is never read" if (folder / "adapter_model.bin").exists() else ""
        raise MissingFilesError(
            f"{folder} has no {ADAPTER_WEIGHTS}{pickled}; save it with safe_serialization=True."
        )


def _find_modules(
    folder: Path, config: PeftConfig, model: ModelSpec
) -> dict[str, tuple[str, dict[str, Tensor]]]:
    """By a layer's own name: the name that PEFT saw, and its matrices "A" and "B"."""
    names = replace(model.tensor_names, bare=True)
    by_stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_file(folder / ADAPTER_WEIGHTS).items():
        stored = unwrapped(key).removeprefix(_PEFT_PREFIX)
        if stored.startswith(names.unused):  # Such as a vision tower, which no text passes.
            continue
        if not (found := _MATRIX.fullmatch(stored)):
            raise StartupError(f"The adapter holds {stored:.200}, but {config.cause_of(stored)}.")
        by_stored[found[1]][found[2]] = tensor
    if left_out := [stored for stored in by_stored if not config.targets(stored)]:  # As in PEFT.
        logger.warning(
            "%s leaves out %d layers that have weights, such as %.200s.",
            folder / ADAPTER_CONFIG,
            len(left_out),
            left_out[0],
        )
    for stored in left_out:
        del by_stored[stored]
    modules = {
        names.canonical(f"{stored}.weight").removesuffix(".weight"): (stored, matrices)
        for stored, matrices in by_stored.items()
    }
    if len(modules) < len(by_stored):
        raise StartupError("The adapter has one layer under two names; save it again.")
    # Some versions of transformers give unused projections to a layer that reads another's keys.
    for layer in model.layers:
        if isinstance(layer, Attention) and layer.source:
            for part in "kv":
                modules.pop(f"{layer.name}.self_attn.{part}_proj", None)
    return modules


def _why_not(name: str) -> str:
    if name == "lm_head" or ".experts" in name:
        kind = "lm_head" if name == "lm_head" else "experts"
        return f"and LoRA on {kind} is not supported; leave it out of target_modules, or {MERGE}"
    return "which is no linear layer of this model; serve the model that it was trained on"


def _check_matrices(
    stored: str, matrices: dict[str, Tensor], shape: tuple[int, int], rank: float, max_rank: int
) -> tuple[Tensor, Tensor]:
    if missing := {"A", "B"} - matrices.keys():
        raise StartupError(f"The adapter lacks the lora_{min(missing)} of {stored}; save it again.")
    a, b, (outputs, inputs) = matrices["A"], matrices["B"], shape
    if not (a.numel() and b.numel()):
        raise StartupError(
            f"The matrices of {stored} are empty, as when a trainer saves one shard of ZeRO-3 or "
            "FSDP; gather the weights, and save the adapter again."
        )
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        raise StartupError(
            f"The lora_A and lora_B of {stored} have shapes {list(a.shape)} and {list(b.shape)}, "
            f"where this model and a rank of {rank:g} imply [{rank:g}, {inputs}] and "
            f"[{outputs}, {rank:g}]; serve the model that it was trained on, and keep its config."
        )
    if rank > max_rank:
        raise StartupError(
            f"The adapter has a rank of {rank:g}, above ",
            Setting("--max-lora-rank", max_rank),
            "; start with a higher one.",
        )
    if not {a.dtype, b.dtype} <= set(FLOATS.values()):
        raise StartupError(f"The matrices of {stored} must be stored as {' or '.join(FLOATS)}.")
    return a, b


def _gather(
    modules: dict[str, _Module], shapes: dict[str, tuple[int, int]], dtype: torch.dtype
) -> AdapterWeights:
    """NumPy does the copying, because torch's threads would spin between the many small calls."""
    ranks = {name: len(module.a) for name, module in modules.items()}
    size = sum(rank * sum(shapes[name]) for name, rank in ranks.items())
    floats, content = torch.empty(size, dtype=torch.float32), []
    for name, (a, b) in split_matrices(floats, ranks, shapes).items():
        (own_a, a_hash), (own_b, b_hash) = _read(modules[name].a), _read(modules[name].b)
        content.append((name, a_hash, b_hash, modules[name].scale))
        np.copyto(a.numpy(), own_a)
        with np.errstate(all="ignore"):
            np.multiply(own_b.T, np.float32(modules[name].scale), out=b.numpy())
    values = floats.to(dtype)
    if not all(map(math.isfinite, values.aminmax())):
        raise StartupError(f"The adapter has values that are not finite in {dtype}.")
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
    return AdapterWeights(digest, ranks, values)


def _read(stored: Tensor) -> tuple[NDArray[np.float32], str]:
    """Its values and their hash. Both are of one copy, since the file may be being written."""
    own = torch.from_numpy(stored.view(torch.uint8).numpy().copy()).view(stored.dtype)
    if own.dtype == torch.bfloat16:
        floats = (own.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    else:
        floats = own.numpy().astype(np.float32, copy=False)
    return floats, hash_tensor(own)
