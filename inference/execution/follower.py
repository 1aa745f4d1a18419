"""The program of ranks 1 and up: load a shard, then run whatever commands rank 0 sends."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import Command, read_command
from replique.inference.execution.ranks import STARTED
from replique.runtime.build_caches import use_build_caches


def main(settings: str, rendezvous: str, rank: str) -> None:
    # A signal to the whole process group is rank 0's to act on; it may want to drain first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    leader = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever libraries print must not reach rank 0's pipe.
    commands: SimpleQueue[Command] = SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands,), daemon=True).start()
    use_build_caches()
    try:
        _follow(WorkerConfig(**json.loads(settings)), Path(rendezvous), int(rank), leader, commands)
    except Exception as error:
        parts = error.message.parts if isinstance(error, StartupError) else [repr(error)]
        leader.write(json.dumps(parts).encode())
        os._exit(1)


def _follow(
    config: WorkerConfig,
    rendezvous: Path,
    rank: int,
    leader: BinaryIO,
    commands: "SimpleQueue[Command]",
) -> None:
    # Imported late: torch takes seconds, and rank 0 may die meanwhile.
    from replique.inference.execution.device import choose_device, make_current
    from replique.inference.execution.group import join_group
    from replique.inference.execution.shard import Shard
    from replique.inference.models.config import served_spec

    folder = Path(config.model)
    model = served_spec(config, folder)
    device = choose_device(config, rank)
    make_current(device)
    leader.write(STARTED)
    own_gpu = device.type == "cuda" and not config.share_gpu
    shard = Shard(
        config, model, folder, device, join_group(rendezvous, rank, config.tp_size, own_gpu)
    )
    while True:
        shard.execute(commands.get())


def _read_commands(commands: "SimpleQueue[Command]") -> None:
    try:
        while (command := read_command(sys.stdin.buffer)) is not None:
            commands.put(command)
    finally:
        os._exit(0)  # The main thread may be in a collective that will never end.


if __name__ == "__main__":
    main(*sys.argv[1:])
