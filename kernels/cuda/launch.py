"""Compiles and launches Triton kernels.

Triton's own launcher compiles at first use, one kernel at a time. This one can rehearse a pass
without running it and then compile all that the pass needs at once, for this chip or for another.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

ALIGNMENT = 16
ROW_ROOM = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    capability: int
    """As in sm_90."""
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        return cls(properties.name, capability, properties.multi_processor_count)


class Source(ASTSource):  # type: ignore[misc]
    parsing = threading.Lock()
    """Python 3.11's parser is not safe across threads. The slow stages still run side by side."""

    def hash(self) -> str:
        """Triton's own key follows the order in which kernels were first used, and so misses."""
        key = (_code_digest(), self.name, self.signature, self.constants, self.attrs)
        return hashlib.sha256(repr(key).encode()).hexdigest()

    def make_ir(self, *arguments: Any, **named: Any) -> Any:
        with self.parsing:
            return super().make_ir(*arguments, **named)


class GluonSource(Source, GluonASTSource):  # type: ignore[misc]
    pass


class Variant(NamedTuple):
    source: Source
    options: dict[str, Any]


class Launcher:
    """A kernel takes its arguments first, then its constants by name, and `DEPENDENT` last.

    Pointers and integers are specialised on being multiples of 16, unless the kernel lists them in
    `do_not_specialize`, as it must for anything that changes from step to step.
    """

    def __init__(self, device: torch.device, chip: Chip, dependent: bool) -> None:
        """`dependent` lets each kernel start before the last has ended; see primitives.py."""
        self.device = device
        self.chip = chip
        self.interpreted = bool(triton.knobs.runtime.interpret)
        self.dependent = dependent and not self.interpreted
        self.compiled: dict[tuple[Any, ...], Any] = {}
        self.serving = False
        self._wanted: dict[tuple[Any, ...], Variant] | None = None
        self._stream = torch._C._cuda_getCurrentRawStream if device.type == "cuda" else lambda _: 0

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        constants["DEPENDENT"] = self.dependent
        if self.interpreted:
            if self._wanted is None:
                kernel[grid](*arguments, **constants)
            return
        traits = _traits(kernel, arguments)
        key = (kernel.fn, warps, stages, registers, *constants.values(), *traits)
        if (binary := self.compiled.get(key)) is None:
            options = {
                "num_warps": warps,
                "num_stages": stages,
                "maxnreg": registers,
                "launch_pdl": self.dependent,
                # The compiler would fuse other multiplies and adds in each variant.
                "enable_fp_fusion": False,
            }
            variant = Variant(_source(kernel, arguments, constants), options)
            if self._wanted is not None:
                self._wanted[key] = variant
                return
            if self.serving:
                logger.warning("Compiling %s while serving.", variant.source.name)
            binary = self.compiled[key] = self._load(self._compile(variant))
        if self._wanted is None:
            x, y, z, *_ = *grid, 1, 1
            stream = self._stream(self.device.index)
            # Not `binary[grid]`, which looks up the device and calls profilers' hooks every time.
            handles = (stream, binary.function, binary.packed_metadata, None, None, None)
            binary.run(x, y, z, *handles, *arguments, *constants.values())

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Skip the launches inside the block, and compile them side by side when it ends."""
        wanted = self._wanted = {}
        try:
            yield
        finally:
            self._wanted = None
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
            binaries = list(pool.map(self._compile, wanted.values()))
        self.compiled.update(zip(wanted, map(self._load, binaries), strict=True))

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """An empty matrix with room for whole tiles of rows behind it, for `products._operand`."""
        return self.empty(ceil_div(rows, ROW_ROOM) * ROW_ROOM, width, dtype=dtype)[:rows]

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array's 32-bit words on the device. Neither waits nor keeps the array."""
        words = np.ascontiguousarray(array).reshape(-1).view(np.int32)
        # torch keeps a pinned block from reuse until the copies that read it have run.
        staged = torch.empty(len(words), dtype=torch.int32, pin_memory=self.device.type == "cuda")
        staged.numpy()[:] = words
        return staged.to(self.device, non_blocking=True)

    def _compile(self, variant: Variant) -> Any:
        target = GPUTarget("cuda", self.chip.capability, 32)
        compiled = triton.compile(variant.source, target, variant.options)
        if self.device.type == "cuda":  # Build the host stub into the cache, for `_load`.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    def _load(self, compiled: Any) -> Any:
        """Not on threads: all host stubs have one module name, so one could get another's code."""
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                compiled[1, 1, 1]
        return compiled


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if need be, contiguous and at the alignment that kernels expect."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def _code_digest() -> str:
    """Of all device code, and of the interfaces whose records it reads."""
    folder = Path(__file__).parent
    texts = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    texts = [text for text in texts if re.search(rb"\n@(triton|gluon)\.jit", text)]
    return hashlib.sha256(
        b"".join([*texts, *(path.read_bytes() for path in sorted(folder.parent.glob("*.py")))])
    ).hexdigest()


def _traits(kernel: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """What a binary depends on: each argument's type, followed by whether it counts as aligned."""
    traits: list[Any] = []
    for parameter, argument in zip(kernel.params, arguments, strict=False):
        kind = type(argument)
        if kind is int:
            traits += kind, not (parameter.do_not_specialize or argument % ALIGNMENT)
        elif kind is Tensor or isinstance(argument, Tensor):
            is_aligned = not (parameter.do_not_specialize or argument.data_ptr() % ALIGNMENT)
            traits += argument.dtype, is_aligned
        elif kind is TensorDescriptor or kind is GluonDescriptor:
            traits += (argument.base.dtype, *argument.block_shape), False
        else:
            traits += kind, False
    return traits


def _source(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Source:
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    constants = dict(constants)
    attributes = {}
    are_aligned = _traits(kernel, arguments)[1::2]
    for parameter, argument, is_aligned in zip(kernel.params, arguments, are_aligned, strict=False):
        if argument is None:
            constants[parameter.name] = None
        else:
            signature[parameter.name] = mangle_type(argument)
        if is_aligned:
            attributes[(parameter.num,)] = [["tt.divisibility", ALIGNMENT]]
    return (GluonSource if kernel.is_gluon() else Source)(kernel, signature, constants, attributes)
