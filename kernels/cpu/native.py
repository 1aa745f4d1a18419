"""Compiling with numba: tasks, their helpers, single instructions, and raw memory.

Kernels take addresses, not arrays, and take the dtype as a number. So there is one compiled form of
each for all models, and a call has no arguments to unbox.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_type_hints

import numba
import numpy as np
import torch
from numba.core import types
from numba.core.typing.templates import AbstractTemplate, infer, infer_global, signature
from numba.extending import lower_builtin, register_jitable
from torch import Tensor

from replique.runtime.jit import njit

Job = TypeVar("Job", bound=tuple[Any, ...])
Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math: LLVM may then neither reorder nor fuse floating-point operations.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def helper(function: Function) -> Function:
    """Make a function callable from compiled code."""
    register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    return function


def declare(key: Any, typer: Callable[..., Any]) -> None:
    """Have numba type calls of `key` with `typer`, which maps argument types to a signature."""

    def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        return typer(*arguments)

    template = type("Template", (AbstractTemplate,), {"key": key, "generic": generic})
    infer_global(key, types.Function(infer(template)))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function for compiled code."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        declare(emit, lambda *_: signature(result, *parameters))
        lower_builtin(emit, *parameters)(lower)
        return emit

    return define


def pointer_to(element: Any) -> Any:
    """A function for compiled code that turns an address into something to index."""
    pointer = types.CPointer(element)
    model = numba.core.datamodel.default_manager[pointer]
    return instruction(pointer, types.int64)(
        lambda builder, address: builder.inttoptr(address, model.get_value_type())
    )


def record_of(dtype: np.dtype[np.void]) -> Any:
    """A function for compiled code from an array's address and an index to that record."""
    record = numba.from_dtype(dtype)
    model = numba.core.datamodel.default_manager[record]
    return instruction(record, types.int64, types.int64)(
        lambda builder, address, index: builder.gep(
            builder.inttoptr(address, model.get_value_type()), [index]
        )
    )


floats = pointer_to(types.float32)
octets = pointer_to(types.uint8)
shorts = pointer_to(types.int16)
ints = pointer_to(types.int32)
longs = pointer_to(types.int64)


def struct_type(record: Any) -> Any:
    """numba's type for a named tuple of ints and floats, each eight bytes in memory."""
    hints = get_type_hints(record).values()
    fields = [types.float64 if hint is float else types.int64 for hint in hints]
    return types.BaseTuple.from_types(fields, record)


def address_of(tensor: Tensor, dtype: torch.dtype) -> int:
    """The start of a contiguous tensor, which the caller keeps alive."""
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor, got {_describe(tensor)}")
    return tensor.data_ptr()


def rows_of(tensor: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    """The start of a matrix whose rows are contiguous, and the elements from one to the next."""
    stride, step = tensor.stride()
    if tensor.dtype is not dtype or (step != 1 and tensor.shape[1] > 1):
        raise ValueError(f"expected contiguous rows of {dtype}, got {_describe(tensor)}")
    return tensor.data_ptr(), stride


def count_rows(tensor: Tensor, width: int) -> int:
    count, actual = tensor.shape
    if actual != width:
        raise ValueError(f"expected rows of {width} values, got {actual}")
    return count


def token_address(token_ids: Tensor, vocabulary_size: int) -> int:
    address = address_of(token_ids, torch.int32)
    if token_ids.numpy().view(np.uint32).max(initial=0) >= vocabulary_size:
        raise IndexError(f"a token id lies outside the vocabulary of {vocabulary_size}")
    return address


def residual_rows(residual: Tensor, out: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    if residual.shape != out.shape:
        raise ValueError(f"expected a residual of {out.shape}, got {residual.shape}")
    return rows_of(residual, dtype)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"


class CFunction:
    """A function with C's calling convention, compiled or loaded when its address is first read."""

    def __init__(self, function: Callable[..., None], *parameters: Any) -> None:
        self._dispatcher = njit(**_OPTIONS)(function)
        self._signature = types.void(*parameters)

    @functools.cached_property
    def address(self) -> int:
        self._dispatcher.compile(self._signature)
        compiled = self._dispatcher.overloads[self._signature.args]
        return types.CompileResultWAP(compiled).address


class Task(CFunction, Generic[Job]):
    """`function(jobs, index, scratch)`, which does one part of `jobs[0]`."""

    def __init__(self, job_type: type[Job], function: Callable[..., None]) -> None:
        super().__init__(function, types.CPointer(struct_type(job_type)), types.int64, types.int64)
        hints = get_type_hints(job_type).values()
        self.layout = struct.Struct("".join("d" if hint is float else "q" for hint in hints))


TASKS: list[Task[Any]] = []


def task(job_type: type[Job]) -> Callable[[Callable[..., None]], Task[Job]]:
    def define(function: Callable[..., None]) -> Task[Job]:
        TASKS.append(Task(job_type, function))
        return TASKS[-1]

    return define
