"""The `replique` command.

Each command is a module here with `add_arguments(parser)` and `run(arguments) -> int`. It imports
anything heavy inside `run`, so that `--help` is quick.
"""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from replique import __version__
from replique.cli.parser import Parser
from replique.errors import RepliqueError
from replique.settings.flags import suggest

COMMANDS = {
    "serve": "Serve a model: a gateway, a worker and a grammar service on this machine.",
    "gateway": "Run the OpenAI-compatible HTTP API in front of workers.",
    "worker": "Run one replica of a model behind gRPC.",
    "grammar": "Run a grammar pod, which turns constraints into token masks.",
    "health": "Ask a service whether it can serve; for probes and scripts.",
    "check": "Test whether any OpenAI-compatible server's answers change with load.",
    "batch": "Answer a file of requests in OpenAI's batch format; run it again to resume.",
    "verify": "Confirm that recorded replies are what a model gives for their requests.",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name not in COMMANDS:
        return _answer_without_command(name)
    command = import_module(f"{__name__}.{name}")
    parser = Parser(prog=f"replique {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    arguments = parser.parse(rest)
    try:
        return command.run(arguments)
    except RepliqueError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _answer_without_command(word: str) -> int:
    if word in ("-h", "--help", "help"):
        print("usage: replique COMMAND ...\n")
        print("An LLM server whose answer depends on the request alone.\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:9}{summary}")
        print("\n`replique COMMAND --help` lists a command's flags.")
        return 0
    if word in ("-v", "--version"):
        print(f"replique {__version__}")
        return 0
    hint = suggest(word, COMMANDS) or "see `replique --help`."
    print(f"replique: {word} is not a command; {hint}", file=sys.stderr)
    return 2
