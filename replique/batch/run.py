"""One run of a batch, from opening its files to its last record."""

import asyncio
import json
import logging
import sqlite3
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from replique.api.encoding import decode
from replique.api.models import Models
from replique.api.routes import Api
from replique.batch.context import is_decided_by, needs_prompt_ids
from replique.batch.division import check_other_outputs, check_own_output
from replique.batch.ledger import Job, Ledger
from replique.batch.lines import Json
from replique.batch.ordering import in_order
from replique.batch.records import Record, Request, encode, error_line
from replique.batch.results import ResultsFile
from replique.batch.shard import Shard, output_path
from replique.engine.model import LocalModel
from replique.errors import RepliqueError, RequestError, StartupError, UnavailableError
from replique.runtime.progress import Progress

_MAX_HELD_BYTES = 128 * 2**20
_ERRORS_SHOWN = 10

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Summary:
    answered_before: int
    answered: int = 0
    failed: int = 0


class _Outcome(NamedTuple):
    line: bytes
    problem: str = ""


def run_batch(
    source: Path, pattern: str, shard: Shard, seed: int, settings: Namespace, from_slurm: bool
) -> Summary:
    """The files are checked before the model loads, so that a mistake is reported at once."""
    try:
        with closing(Ledger(shard, seed)) as ledger:
            ledger.read_input(source)
            if from_slurm:
                check_other_outputs(pattern, shard, ledger)
            with ResultsFile(output_path(pattern, shard.number)) as results:
                ledger.read_results(results)
                if from_slurm:
                    check_own_output(results.path, shard, ledger)
                with closing(LocalModel(settings)) as model:
                    batch = Batch(ledger, results, model, settings.served_model_name or ())
                    return asyncio.run(batch.run())
    except sqlite3.OperationalError as error:
        raise StartupError(
            f"The input cannot be indexed ({error}); set TMPDIR to a folder with room for it."
        ) from error


def _check_same_model(ledger: Ledger, output: Path, models: Models, context: int) -> None:
    for choice, recorded in sorted(ledger.fingerprints, key=repr):
        try:
            fingerprint = models.choose(*choice).frontend.fingerprint()
        except RepliqueError:
            fingerprint = f"nothing named {choice[1] or choice[0]!r}"
        if fingerprint != recorded:
            raise StartupError(
                f"{output} has results from fingerprint {recorded}, and this model has "
                f"{fingerprint}. They are never mixed, so resume with the same model, "
                "settings and kind of device, or choose another output."
            )
    if other_contexts := ledger.contexts - {context}:
        raise StartupError(
            f"{output} has replies that were cut to fit a context of {min(other_contexts)} tokens, "
            f"and this run has {context}. They are never mixed, so resume with --max-model-len "
            f"{min(other_contexts)}, or choose another output."
        )
    if ledger.shortest_context > context:
        raise StartupError(
            f"{output} has a reply that needs a context of {ledger.shortest_context} tokens, and "
            f"this run would cut it at {context}. Raise --max-model-len, or choose another output."
        )


class Batch:
    def __init__(
        self, ledger: Ledger, results: ResultsFile, model: LocalModel, names: Sequence[str]
    ) -> None:
        self._context = model.info().max_model_len
        # Beside adapters, a mistyped name must not mean the model itself.
        known = (*names, model.config.model) if model.config.lora_modules else ()
        self._api = Api(model.frontend, known)
        _check_same_model(ledger, results.path, self._api.models, self._context)
        self._ledger = ledger
        self._results = results
        self._concurrency = model.concurrency
        self._summary = Summary(ledger.answered)
        self._progress = Progress(ledger.total, "requests", done=ledger.answered)

    async def run(self) -> Summary:
        with self._progress:
            self._results.repair()
            await in_order(
                self._ledger.jobs(),
                self._answer,
                self._write,
                concurrency=self._concurrency,
                weigh=lambda outcome: len(outcome.line),
                max_held=_MAX_HELD_BYTES,
            )
            self._results.sync()
        return self._summary

    async def _answer(self, job: Job) -> _Outcome:
        tokens = 0
        try:
            if isinstance(job.request, RequestError):
                raise job.request
            reply = await self._reply(job.request)
            usage = reply["usage"]
            tokens = usage.get("completion_tokens") or usage.get("output_tokens", 0)
            record = Record(job.custom_id, job.request, reply)
            if is_decided_by(self._context, record):
                record = replace(record, max_model_len=self._context)
            return _Outcome(record.to_line())
        except UnavailableError:
            raise  # The line is not at fault, so it gets no error record.
        except Exception as error:
            if not isinstance(error, RepliqueError):
                logger.exception(f"Line {job.number} met an internal error")
            line = error_line(job.number, job.custom_id, error)
            return _Outcome(line, f"line {job.number}: {error}")
        finally:
            self._progress.advance(tokens)

    async def _reply(self, request: Request) -> Json:
        body = decode(encode(request.body))  # The server's own limits on a body.
        reply = await self._api.call(request.url, body | {"return_token_ids": True})
        try:
            json.dumps(body, allow_nan=False)  # After the call, whose error would name the field.
        except ValueError:
            raise RequestError("body", "has NaN or Infinity, which JSON lacks; use null") from None
        if not (body.get("return_token_ids") or needs_prompt_ids(request)):
            for part in (reply, *reply.get("choices", ())):  # The record has the prompt already.
                part.pop("prompt_token_ids", None)
        return reply

    def _write(self, outcome: _Outcome) -> None:
        if not outcome.problem:
            self._summary.answered += 1
        else:
            self._summary.failed += 1
            if self._summary.failed <= _ERRORS_SHOWN:
                self._progress.print(outcome.problem, sys.stderr)
            if self._ledger.has_error(outcome.line):
                return
        self._results.append(outcome.line)
