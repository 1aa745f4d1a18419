"""Threads that share the parts of one job, without the GIL.

The caller works too, and parts go to whoever asks first. So it never waits for a thread to wake or
to get a core, only for parts already begun, and a crowded machine costs little more than its share.
numba's own pools wait for every thread at a barrier, and one of them aborts on concurrent callers.
"""

import ctypes
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from replique.kernels.cpu.native import CFunction, Job, Task, helper, instruction, longs
from replique.kernels.cpu.vectors import I8, I64, Builder, Value, emit_call, emit_pointer

# Words of the shared state. Those that threads contend for have a cache line each.
_UNCLAIMED, _UNFINISHED, _SLEEPERS = 0, 16, 32
_FUNCTION, _PARTS, _SERIAL, _SCRATCH, _SCRATCH_BYTES, _WAKE_PIPE, _CLAIM_DIVISOR = range(48, 55)
_JOB, _WORDS = 56, 128

_IDLE_YIELDS = 400  # Some 200 µs: bridges the Python between two kernels, not an idle server.
_FINISH_SPINS = 2000
_FINISH_SLEEP_MICROSECONDS = 20

_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@instruction(types.int64, types.int64, types.int64)
def _peek(builder: Builder, state: Value, word: Value) -> Value:
    return builder.load_atomic(emit_pointer(builder, state, word, I64), "acquire", 8)


@instruction(types.int64, types.int64, types.int64, types.int64)
def _add(builder: Builder, state: Value, word: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", emit_pointer(builder, state, word, I64), amount, "seq_cst")


@instruction(types.int64, types.int64, types.int64, types.int64)
def _swap(builder: Builder, state: Value, word: Value, value: Value) -> Value:
    return builder.atomic_rmw("xchg", emit_pointer(builder, state, word, I64), value, "seq_cst")


@instruction(types.void)
def _pause(builder: Builder) -> None:
    if platform.machine() == "x86_64":
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void, types.int64, types.int64, types.int64, types.int64)
def _call(builder: Builder, function: Value, job: Value, index: Value, scratch: Value) -> None:
    prototype = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64, I64])
    arguments = [builder.inttoptr(job, I8.as_pointer()), index, scratch]
    builder.call(builder.inttoptr(function, prototype.as_pointer()), arguments)


@helper
def _work(state: int, thread: int) -> None:
    """Do parts until none is left. The job is read only after a claim, which holds it in place."""
    words = longs(state)
    serial = -1
    while True:
        # Long runs of neighbouring parts read memory fastest; short ones let threads end together.
        wanted = max(1, _peek(state, _UNCLAIMED) // words[_CLAIM_DIVISOR])
        unclaimed = _add(state, _UNCLAIMED, -wanted)
        if unclaimed <= 0:
            return
        scratch = words[_SCRATCH] + thread * words[_SCRATCH_BYTES]
        if serial != words[_SERIAL]:
            serial = words[_SERIAL]
            longs(scratch)[0] = -1
        first, count = words[_PARTS] - unclaimed, min(wanted, unclaimed)
        for index in range(first, first + count):
            _call(words[_FUNCTION], state + 8 * _JOB, index, scratch)
        _add(state, _UNFINISHED, -count)


def _lead(state: int, function: int, parts: int) -> None:
    words = longs(state)
    if parts == 1:
        longs(words[_SCRATCH])[0] = -1
        _call(function, state + 8 * _JOB, 0, words[_SCRATCH])
        return
    words[_FUNCTION] = function
    words[_PARTS] = parts
    words[_UNFINISHED] = parts
    words[_SERIAL] += 1
    _swap(state, _UNCLAIMED, parts)
    if _peek(state, _SLEEPERS) > 0:
        # One byte wakes one thread. Any bytes will do.
        _write(words[_WAKE_PIPE], state, min(_swap(state, _SLEEPERS, 0), 8 * _WORDS))
    _work(state, 0)
    spins = 0
    while _peek(state, _UNFINISHED) > 0:
        spins += 1
        if spins < _FINISH_SPINS:
            _pause()
        else:
            _usleep(_FINISH_SLEEP_MICROSECONDS)  # A thread lost its core mid-part; offer it ours.


def _follow(state: int, thread: int, pipe: int) -> None:
    idle = 0
    while True:
        if _peek(state, _UNCLAIMED) > 0:
            _work(state, thread)
            idle = 0
        elif idle < _IDLE_YIELDS:
            _sched_yield()
            idle += 1
        else:
            _add(state, _SLEEPERS, 1)
            if _read(pipe, state + 8 * (_SLEEPERS + 1), 1) == 0:
                return
            idle = 0


_LEAD, _FOLLOW = (CFunction(function, *[types.int64] * 3) for function in (_lead, _follow))
_without_gil = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


def _run_follower(
    follow: Callable[..., None], words: NDArray[np.int64], thread: int, pipe: int
) -> None:
    try:
        follow(words.ctypes.data, thread, pipe)
    finally:
        os.close(pipe)


class Pool:
    """Safe for concurrent callers, who take turns. Its threads end when it is collected."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lock = threading.Lock()
        # Not a tensor: a daemon thread that frees one while Python exits aborts the process.
        self._words = np.frombuffer(mmap.mmap(-1, 8 * _WORDS, flags=mmap.MAP_PRIVATE), np.int64)
        self._address = self._words.ctypes.data
        self._words[_CLAIM_DIVISOR] = 2 * threads - 1
        self._job = self._words[_JOB:].data
        self._grow(1 << 16)
        self._lead = _without_gil(_LEAD.address)

        sleep_end, wake_end = os.pipe()
        self._words[_WAKE_PIPE] = wake_end
        # Not at exit: a daemon thread may still be running jobs then.
        weakref.finalize(self, os.close, wake_end).atexit = False
        for thread in range(1, threads):
            arguments = (_without_gil(_FOLLOW.address), self._words, thread, os.dup(sleep_end))
            name = f"replique-kernels-{thread}"
            threading.Thread(target=_run_follower, args=arguments, name=name, daemon=True).start()
        os.close(sleep_end)

    def run(self, task: Task[Job], job: Job, parts: int, scratch_bytes: int = 0) -> None:
        """Call the task for each part, and wait for all.

        Each thread has scratch memory of its own, whose first int64 is -1 when it joins a job.
        """
        function = task.address
        with self._lock:
            if scratch_bytes > self._scratch_bytes:
                self._grow(2 * scratch_bytes)
            task.layout.pack_into(self._job, 0, *job)
            self._lead(self._address, function, parts)

    def _grow(self, scratch_bytes: int) -> None:
        size = -(-scratch_bytes // 4096) * 4096
        self._scratch = torch.empty(self.threads * size, dtype=torch.uint8, device="cpu")
        self._words[_SCRATCH] = self._scratch.data_ptr()
        self._words[_SCRATCH_BYTES] = self._scratch_bytes = size
