"""The hash of each tensor of the served checkpoint, so that an update hashes only what it brings.

An update from tensors counts as an edit of that checkpoint: each tensor takes the place, the name
and the layout of those that it replaces. So its digest is the one that the edited files would have.
"""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from replique.errors import RequestError
from replique.inference.models import random_tensors
from replique.inference.models.files import Index, TensorFiles
from replique.inference.models.formats.detection import check_tensor_names
from replique.inference.models.hashing import StoredTensor, hash_tensor, hash_threads
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import Table, linears, tensor_shapes

_WHOLE: Index = ()


@dataclass(frozen=True, slots=True)
class Manifest:
    tensors: Mapping[str, StoredTensor]
    """By the names that layers use."""
    random: bool = False
    """Whether the other weights are those of `--load-format dummy`."""

    @classmethod
    def read(cls, spec: ModelSpec, folder: Path, dummy: bool = False) -> "Manifest":
        if dummy:
            return cls({}, random=True)
        files = TensorFiles(folder, spec.tensor_names)
        check_tensor_names(spec, files.names())  # A refused start cannot exit while this hashes.
        return cls(files.hash())

    def digest(self) -> str:
        """Of every tensor's name, type, shape and bytes, however they are spread over files."""
        stored = sorted(self.tensors.values(), key=lambda each: each.name)
        columns = [each.name for each in stored], [each.hash for each in stored]
        digest = xxhash.xxh3_128_hexdigest(json.dumps(columns).encode())
        if not self.random:
            return digest
        random = f"dummy {random_tensors.VERSION} {torch.__version__}"  # torch's generator.
        return f"{random} {digest}" if stored else random


class Edit(NamedTuple):
    tensors: dict[str, Tensor]
    """By the names that layers use. A tied head is under its embedding's."""
    tied: bool
    manifest: Manifest
    """After the edit."""


class ManifestEditor:
    """Checks a trainer's tensors against the model, and finds their places in its checkpoint."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def edit(self, manifest: Manifest, named_tensors: list[tuple[str, Any]], field: str) -> Edit:
        if self._spec.quantization:
            raise RequestError(field, "a quantised model takes only a whole checkpoint's folder")
        given, names = self._check(named_tensors, field)
        stored = dict(manifest.tensors)
        tied_pair = self._tied_pair(stored)
        if tied_pair:
            _merge_tied(*tied_pair, given, stored, field)
            if tied_pair[1] in names:
                names.setdefault(tied_pair[0], tied_pair[0])

        pieces: dict[str, tuple[str, Tensor]] = {}
        for name, tensor in given.items():
            for place, index in self._places(name, stored, manifest.random, field):
                old = stored.get(place)
                if place in pieces:
                    raise RequestError(field, f"{place} is given twice, once among stacked experts")
                self._check_dtype(names[name], tensor.dtype, old, field)
                pieces[place] = old.name if old else names[name], tensor[index]

        with ThreadPoolExecutor(hash_threads()) as pool:
            stored |= zip(pieces, pool.map(lambda each: _hash(*each), pieces.values()), strict=True)
        random = manifest.random and not self._required(tied_pair) <= stored.keys()
        return Edit(given, tied_pair is not None, Manifest(stored, random))

    def check_successor(self, old: Manifest, new: Manifest, field: str) -> None:
        """For a checkpoint that has no config to tell it from another model's."""
        for name, tensor in new.tensors.items():
            if name not in old.tensors and name not in self._shapes:
                raise RequestError(field, f"the model has no weight {tensor.name:.200}")
            self._check_dtype(tensor.name, tensor.dtype, old.tensors.get(name), field)

    def _check_dtype(
        self, name: str, dtype: torch.dtype | None, old: StoredTensor | None, field: str
    ) -> None:
        own = self._spec.dtype
        if dtype not in (own, old.dtype if old else own):
            reason = f"{name} is {dtype} and the model is {own}; convert it with .to({own})"
            raise RequestError(field, reason)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: shape
            for each in self._spec.weights
            for name, shape in tensor_shapes(each).items()
        }

    @cached_property
    def _stacks(self) -> dict[str, dict[str, Index]]:
        """For each tensor of stacked experts, the place in it of each expert's own."""
        stacks: dict[str, dict[str, Index]] = {}
        for linear in (each for weight in self._spec.weights for each in linears(weight)):
            if (stack := linear.stacked_in) and not stack.transposed:
                _, _, index = linear.stored_in([stack.name], slice(0, linear.shape[0]))
                stacks.setdefault(stack.name, {})[f"{linear.name}.weight"] = index
        return stacks

    def _check(
        self, named_tensors: list[tuple[str, Any]], field: str
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and their given names, each by the name that layers use."""
        tensors, names = {}, {}
        for given, value in named_tensors:
            if given.startswith(self._spec.tensor_names.unused):
                continue
            name = self._spec.tensor_names.canonical(given)
            if name not in self._shapes:
                close = get_close_matches(name[:200], self._shapes, n=1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise RequestError(field, f"the model has no weight {given:.200}{hint}")
            if name in tensors:
                raise RequestError(field, f"{given} is given twice")
            tensor = value.detach() if isinstance(value, Tensor) else None
            if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
                raise RequestError(
                    field, f"{given} must be a plain tensor with its data; gather a sharded one"
                )
            if tensor.shape != self._shapes[name]:
                raise RequestError(
                    field,
                    f"{given} has shape {list(tensor.shape)} where the model has "
                    f"{list(self._shapes[name])}",
                )
            tensors[name], names[name] = tensor, given
        # Other threads read them, and would not wait for what the caller's stream is writing.
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return tensors, names

    def _places(
        self, name: str, stored: Mapping[str, StoredTensor], random: bool, field: str
    ) -> Iterator[tuple[str, Index]]:
        """The stored tensors that a given one replaces, and the part of it that each takes."""
        if name in stored or (random and name in self._stacks):
            yield name, _WHOLE
        elif name in self._stacks:
            yield from self._stacks[name].items()
        elif stack := next((each for each in self._stacks if name in self._stacks[each]), None):
            raise RequestError(field, f"this model's experts are stacked; give all in {stack}")
        else:
            yield name, _WHOLE

    def _tied_pair(self, stored: Mapping[str, StoredTensor]) -> tuple[str, str] | None:
        """The names of the embedding and the head, if they are one weight."""
        for table in self._spec.weights:
            if isinstance(table, Table) and table.tied:
                pair = f"{table.name}.weight", f"{table.head.parts[0].name}.weight"
                if len({stored[name].hash for name in pair if name in stored}) <= 1:
                    return pair
        return None

    def _required(self, tied_pair: tuple[str, str] | None) -> set[str]:
        own_tensors = (name for stack in self._stacks.values() for name in stack)
        return self._shapes.keys() - {*own_tensors, *(tied_pair or ())[1:]}


def _merge_tied(
    embedding: str, head: str, given: dict[str, Tensor], stored: dict[str, StoredTensor], field: str
) -> None:
    """Either name sets both. As transformers saves it, the checkpoint then has the embedding."""
    if head in given:
        tensor = given.pop(head)
        other = given.setdefault(embedding, tensor)
        same = other.is_set_to(tensor) if other.device == tensor.device else False
        if not same and hash_tensor(other) != hash_tensor(tensor):
            raise RequestError(field, f"{head} is tied to {embedding}, and differs from it")
    if embedding in given and (copy := stored.pop(head, None)):
        stored.setdefault(embedding, replace(copy, name=embedding))


def _hash(name: str, tensor: Tensor) -> StoredTensor:
    return StoredTensor(name, tensor.dtype, hash_tensor(tensor))
