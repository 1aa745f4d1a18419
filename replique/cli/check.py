"""`replique check URL`. Exits 0 if all replies agree, 1 on a difference, and 2 if it cannot run."""

import sys
from argparse import Namespace
from contextlib import closing

from replique.cli.parser import Parser
from replique.settings.flags import Flag, count, seconds

FLAGS = (
    Flag("--model", "The model to ask for. Default: the first that the server lists."),
    Flag("--api-key", "The server's key.", variable="REPLIQUE_API_KEY"),
    Flag("--requests", "Copies of the chat in each of the two rounds.", count, 100),
    Flag("--concurrency", "Threads that send at once.", count, 8),
    Flag("--max-tokens", "The length of each reply. Longer ones diverge more often.", count, 64),
    Flag("--timeout", "Seconds to wait for one reply.", seconds, 600.0),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("url", metavar="URL", help="The server, as in http://127.0.0.1:8000.")
    parser.add_flags("experiments", FLAGS)


def run(arguments: Namespace) -> int:
    from replique.check.client import CheckError

    try:
        differences = _count_differences(arguments)
    except CheckError as error:
        print(f"replique check: {error}", file=sys.stderr)
        return 2
    if differences:
        print(f"Not deterministic: {differences} replies changed under load.")
        return 1
    print("Deterministic: no reply changed under load.")
    return 0


def _count_differences(arguments: Namespace) -> int:
    from replique.check.client import ChatClient
    from replique.check.experiments import perform, plan
    from replique.check.report import summarize

    client = ChatClient(arguments.url, arguments.model, arguments.api_key, arguments.timeout)
    differences = 0
    with closing(client):
        client.find_refused_fields()
        print(f"Checking {client.model} at {arguments.url}")
        if client.refused_fields:
            print(f"Leaving out what the server refuses: {', '.join(client.refused_fields)}")
        for experiment in plan(arguments.requests, arguments.max_tokens, arguments.concurrency):
            print(f"\n{experiment.name}: {experiment.description}", flush=True)
            pairs = perform(experiment, client.chat, arguments.concurrency)
            differences += sum(alone != loaded for alone, loaded in pairs)
            for line in summarize(pairs):
                print(f"  {line}")
            if not any(alone.logprobs for alone, _ in pairs):
                print("  only text was compared, since the server gave no logprobs")
    print(f"\nFingerprints seen: {', '.join(sorted(client.fingerprints)) or 'none'}")
    return differences
