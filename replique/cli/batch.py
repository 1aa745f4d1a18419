"""`replique batch MODEL IN.jsonl OUT.jsonl`

Exits 0 once every line has its record, unless all of them are errors, or any with --strict.
"""

import os
import re
import sys
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from replique.batch.shard import Shard, output_path
from replique.cli.parser import Parser
from replique.settings.flags import Flag
from replique.settings.foreign import FOREIGN_FLAGS
from replique.settings.foreign.flag import harmless
from replique.settings.local import LOCAL_MODEL_FLAGS, SERVER_FLAGS
from replique.settings.reader import CONFIG


def _shard(text: str) -> Shard:
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ArgumentTypeError(f"must be I/N with I from 0 to N-1, such as 0/4; got {text!r}")
    return Shard(int(parts[1]), int(parts[2]))


FLAGS = (
    Flag(
        "--shard",
        "I/N takes every Nth request from the Ith, counting from 0. Default: this task's share of "
        "a Slurm array, or else all.",
        _shard,
    ),
    Flag("--seed --random-seed", "With its custom_id, seeds a request that has none.", int, 0),
    Flag(
        "--served-model-name",
        "Other names for MODEL. With --lora-modules, an unknown name fails its line.",
        many=True,
    ),
    Flag("--strict", "Exit with 1 if any line fails.", parse=None, default=False),
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL IN.jsonl OUT.jsonl [flags]"
    parser.add_argument("model", metavar="MODEL", help="A folder or hub id.")
    parser.add_argument("input", metavar="IN", help="Requests in OpenAI's batch format.")
    parser.add_argument(
        "output", metavar="OUT", help="Results are added here. {shard} in the name stands for I."
    )
    parser.add_flags("batch", FLAGS)
    add_local_model_flags(parser)
    parser.add_foreign_flags(harmless("--model|--model-path=", "MODEL names the model."))


def add_local_model_flags(parser: Parser) -> None:
    """The flags of a model in this process."""
    parser.add_flags("model", (CONFIG, *LOCAL_MODEL_FLAGS))
    parser.add_foreign_flags((*FOREIGN_FLAGS, *SERVER_FLAGS))


def run(arguments: Namespace) -> int:
    from replique.batch.run import run_batch

    slurm = None if arguments.shard else Shard.from_slurm(os.environ)
    shard, pattern = arguments.shard or slurm or Shard(), arguments.output
    output = output_path(pattern, shard.number)
    if slurm:
        print(f"This task of a Slurm array takes shard {shard}, into {output}.", file=sys.stderr)
    summary = run_batch(
        Path(arguments.input), pattern, shard, arguments.seed, arguments, from_slurm=bool(slurm)
    )
    counts = [f"{summary.answered} answered"]
    if summary.answered_before:
        counts.append(f"{summary.answered_before} kept from before")
    if summary.failed:
        counts.append(f"{summary.failed} failed")
    share = f" (shard {shard})" if shard.total > 1 else ""
    print(f"{output}{share}: {', '.join(counts)}.", file=sys.stderr)
    none_answered = not (summary.answered or summary.answered_before)
    return int(summary.failed > 0 and (arguments.strict or none_answered))
