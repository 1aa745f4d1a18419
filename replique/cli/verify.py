"""`replique verify RECORDS.jsonl`

Exits 0 if all are confirmed, 1 if one differs, 2 if it cannot run, and 3 if some went unchecked.
"""

import os
import sys
from argparse import Namespace
from pathlib import Path

from replique.cli.batch import add_local_model_flags
from replique.cli.parser import Parser
from replique.errors import RepliqueError, StartupError
from replique.settings.flags import Flag, command_line, count, seconds
from replique.settings.local import LOCAL_MODEL_FLAGS

FLAGS = (
    Flag("--url", "A server to ask, as in http://127.0.0.1:8000."),
    Flag("--model --model-path", "Or a model to load here: a folder or hub id."),
    Flag("--json", "Print a JSON verdict for every record.", parse=None, default=False),
    Flag("--api-key", "The server's key.", variable="REPLIQUE_API_KEY"),
    Flag("--concurrency", "Records that the server is sent at once.", count, 16),
    Flag("--timeout", "Seconds to wait for the server's reply to one.", seconds, 600.0),
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RECORDS.jsonl (--url URL | --model MODEL) [flags]"
    parser.add_argument(
        "records", metavar="RECORDS", type=Path, help="Batch results, or requests with replies."
    )
    parser.add_flags("verification", FLAGS)
    add_local_model_flags(parser)


def run(arguments: Namespace) -> int:
    from replique.verify.run import run_verification

    try:
        if (arguments.url is None) == (arguments.model is None):
            raise StartupError("Give either --url, to ask a server, or --model, to load one here.")
        if arguments.url and (words := command_line(LOCAL_MODEL_FLAGS, arguments)):
            raise StartupError(f"{words[0]} is for a model loaded here; a server has its own.")
        return run_verification(arguments.records, arguments)
    except RepliqueError as error:
        print(f"replique verify: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As in `replique verify --json ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
