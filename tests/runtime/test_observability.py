import json
import logging
import sys

import httpx
import pytest
from prometheus_client import Counter

from replique.errors import StartupError
from replique.runtime.observability import LogFormatter, new_registry, serve_metrics


def line(log_format, message, secrets=(), exc_info=None, **facts):
    record = logging.makeLogRecord(
        {"msg": message, "levelname": "INFO", "exc_info": exc_info} | facts
    )
    return LogFormatter("worker", log_format, secrets).format(record)


def test_json_line_holds_the_facts_and_the_gateways_request_id():
    record = json.loads(line("json", "done", request_id="abc.4#17", tokens=3))
    del record["time"]
    assert record == {
        "level": "info",
        "service": "worker",
        "message": "done",
        "request_id": "abc",
        "tokens": 3,
    }


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_secrets_are_blanked_and_a_value_cannot_start_a_line(log_format):
    text = line(log_format, "key hunter2", ["hunter2"], url="rediss://:p@ss@host:1/0", id="a\nb")
    assert "key ***" in text
    assert "rediss://:***@host:1/0" in text
    assert "\n" not in text


def test_exception_over_a_request_is_logged_without_what_it_quotes():
    prompt = "my diary"
    try:
        {}[prompt]
    except KeyError:
        error = sys.exc_info()
    text = line("text", "failed", exc_info=error, request_id="abc")
    assert "KeyError" in text
    assert __file__ in text
    assert prompt not in text
    assert prompt in line("text", "failed", exc_info=error)


def test_metrics_are_served_and_a_busy_port_is_refused():
    registry = new_registry()
    Counter("things", "Things.", registry=registry).inc(3)
    address = serve_metrics("127.0.0.1:0", registry)
    assert "things_total 3.0" in httpx.get(f"http://{address}/metrics", timeout=60).text
    with pytest.raises(StartupError, match="already in use"):
        serve_metrics(address, registry)
