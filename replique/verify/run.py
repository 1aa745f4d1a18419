"""One run of `replique verify`."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import aclosing, closing
from itertools import chain, islice
from pathlib import Path

from replique.batch.lines import Line, read_lines
from replique.engine.model import LocalModel
from replique.runtime.progress import Progress
from replique.verify.replay import Target
from replique.verify.report import Report
from replique.verify.targets import LocalTarget, ServerTarget
from replique.verify.verdicts import judge_all


def run_verification(path: Path, settings: Namespace) -> int:
    """Return the exit status."""
    total = sum(1 for _ in read_lines(path)) if path.is_file() else None  # A pipe is read once.
    rest = read_lines(path)
    lines = chain(list(islice(rest, 1)), rest)  # A bad path should not wait for the model.
    if settings.url is not None:
        return asyncio.run(_ask_server(lines, total, settings))
    with closing(LocalModel(settings)) as model:
        return asyncio.run(_report(lines, total, LocalTarget(model), settings.json))


async def _ask_server(lines: Iterable[Line], total: int | None, settings: Namespace) -> int:
    server = ServerTarget(settings.url, settings.api_key, settings.concurrency, settings.timeout)
    async with aclosing(server):
        await server.connect()
        return await _report(lines, total, server, settings.json)


async def _report(lines: Iterable[Line], total: int | None, target: Target, as_json: bool) -> int:
    with Progress(total, "records") as progress:
        report = Report(progress, as_json)
        await judge_all(lines, target, report.add)
    print(report.summary(), file=sys.stderr if as_json else sys.stdout)
    return report.exit_status()
