"""Structured logs and Prometheus metrics.

Log with the standard library: a fixed message, and the facts in `extra`. Never log a prompt, an
output or a schema.

    logger.info("request finished", extra={"request_id": request_id, "output_tokens": 12})
"""

import json
import logging
import re
import sys
import traceback
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from replique.runtime.discovery import join_address, listen_on, split_address

LogFormat = Literal["text", "json"]

LATENCY_BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0),
)
"""Seconds: from one mask to one long request."""

_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_CHOICE_AND_ATTEMPT = re.compile(r"\.\d+#\d+$")  # Stripped, so that logs share one id.
_URL_PASSWORD = re.compile(r"(\w://[^/\s:@]*:)[^/\s]*@")


def configure_logging(
    service: str,
    level: str = "info",
    log_format: LogFormat = "text",
    secrets: Iterable[str | None] = (),
) -> None:
    """Send this process's logs to stderr, one record a line, with `secrets` blanked."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LogFormatter(service, log_format, secrets, verbose=level == "debug"))
    # Libraries stay at warnings: their debug lines quote what they are given.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("replique").setLevel(level.upper())


class LogFormatter(logging.Formatter):
    def __init__(
        self,
        service: str,
        log_format: LogFormat,
        secrets: Iterable[str | None] = (),
        verbose: bool = False,
    ) -> None:
        super().__init__()
        self._service = service
        self._json = log_format == "json"
        self._secrets = [secret for secret in secrets if secret]
        self._verbose = verbose

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        message = self._redact(record.getMessage())
        facts = {
            name: self._redact(value)
            for name, value in vars(record).items()
            if name not in _RECORD_FIELDS
        }
        if "request_id" in facts:
            facts["request_id"] = _CHOICE_AND_ATTEMPT.sub("", str(facts["request_id"]))
        trace = self._redact(self._traceback(record))
        if self._json:
            head = {"time": time, "level": level, "service": self._service, "message": message}
            return json.dumps(head | facts | ({"traceback": trace} if trace else {}))
        pairs = "".join(f" {name}={_quote(value)}" for name, value in facts.items())
        return f"{time[11:23]} {level:7} {self._service:7} {message}{pairs}\n{trace}".rstrip()

    def _traceback(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return ""
        if hasattr(record, "request_id") and not self._verbose:
            # The exception's message may quote the request, so it is left out.
            return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
        return "".join(traceback.format_exception(error))

    def _redact(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        text = _URL_PASSWORD.sub(r"\1***@", str(value))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def new_registry() -> CollectorRegistry:
    """A registry for one service's metrics, holding its process's CPU time and memory."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def serve_metrics(listen: str, registry: CollectorRegistry) -> str:
    """Serve `registry` over HTTP from a daemon thread, and return the address taken."""
    listen_on(listen).close()
    host, port = split_address(listen)
    server, _ = start_http_server(port, host, registry)
    return join_address(host, server.server_port)


def _quote(value: Any) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else json.dumps(text)
