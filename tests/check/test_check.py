"""`replique check` against our own server, and against small ones with known faults."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from replique.cli import main
from tests.support.mesh import free_port

SHORT = ["--requests", "4", "--max-tokens", "8"]


@contextmanager
def other_server(answer):
    """`answer(body)` gives a status and a choice."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "other"}]})

        def do_POST(self):
            status, choice = answer(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.reply(status, {"choices": [choice]})

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def choice(tokens, logprobs):
    content = [{"token": t, "logprob": p} for t, p in zip(tokens, logprobs, strict=True)]
    return {"message": {"content": "".join(tokens)}, "logprobs": {"content": content}}


def test_our_server_passes(tiny_mesh, capsys):
    assert main(["check", tiny_mesh.url, "--requests", "16", "--max-tokens", "16"]) == 0
    output = capsys.readouterr().out
    assert "0 of 32 replies differ" in output
    assert "only text" not in output
    assert "refuses" not in output


def test_differences_are_counted_and_located(capsys):
    usual = choice(["one ", "two ", "three"], [-1.0, -2.0, -3.0])
    odd = {
        2: choice(["one ", "two ", "four"], [-1.0, -2.0, -4.0]),
        5: choice(["one ", "two ", "three"], [-1.0, -2.0000002, -3.0]),
    }
    numbers = itertools.count()

    def answer(body):
        return 200, odd.get(next(numbers), usual) if len(body["messages"]) > 1 else usual

    with other_server(answer) as url:
        assert main(["check", f"{url}/v1", *SHORT]) == 1
    output = capsys.readouterr().out
    assert "2 of 8 replies differ: 1 in text, 1 in logprobs only" in output
    assert "text first parts at character 8" in output
    assert "logprobs first part at token 1: -2.0 alone, -2.0000002 under load" in output


def test_fields_that_a_server_refuses_are_left_out_and_named(capsys):
    def answer(body):
        return 400 if {"top_k", "logprobs"} & set(body) else 200, {"message": {"content": "same"}}

    with other_server(answer) as url:
        assert main(["check", url, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "refuses: logprobs, top_k" in output
    assert "only text was compared" in output


def test_trouble_is_not_reported_as_a_difference(capsys):
    assert main(["check", f"127.0.0.1:{free_port()}"]) == 2
    assert "cannot be reached" in capsys.readouterr().err
    for status, words in ((401, "--api-key"), (500, "answered 500"), (200, "chat completion")):
        with other_server(lambda _, status=status: (status, None)) as url:
            assert main(["check", url]) == 2
        assert words in capsys.readouterr().err
