"""Clients that stall, trickle or send too much, on raw sockets."""

import contextlib
import http.client
import json
import re
import select
import socket

import psutil
import pytest

from replique.gateway.protocol import MAX_HEADER_BYTES, MAX_PIPELINED_REQUESTS
from tests.support.mesh import wait_until
from tests.support.scripted import END, scripted_frontend, serve_gateway

TIMEOUT = 0.5
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
FLOOD = {"prompt": " information" * 8000, "echo": True, "n": 128}
"""Its reply is more than the kernel's buffers hold."""


def post(length, route="/v1/completions"):
    return f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n".encode()


def request(body):
    content = json.dumps(body).encode()
    return post(len(content)) + content


@pytest.fixture(scope="module")
def patient():
    with serve_gateway(scripted_frontend(), client_timeout=600) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def impatient():
    with serve_gateway(scripted_frontend(), client_timeout=TIMEOUT) as gateway:
        yield gateway


@pytest.fixture
def stream():
    stream = scripted_frontend().stream
    yield stream
    wait_until(lambda: stream.live == 0)


def connect(gateway):
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((gateway.base_url.host, gateway.base_url.port))
    return client


def read_reply(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, json.loads(response.read())


def is_served(client):
    """Whether the gateway, which runs in this process, still has its end of the connection."""
    ours = client.getsockname()
    return any(each.raddr == ours for each in psutil.Process().net_connections("tcp4"))


def trickle(client):
    """A byte now and then, far more often than the timeout, until the gateway reacts."""
    with contextlib.suppress(ConnectionError):
        for _ in range(900):
            if select.select([client], [], [], TIMEOUT / 10)[0]:
                return
            client.send(b"a")
        pytest.fail("the gateway kept waiting")


def test_a_connection_that_sends_nothing_is_closed(impatient):
    with connect(impatient) as client:
        assert client.recv(1) == b""


@pytest.mark.parametrize("trickles", [False, True], ids=["stalls", "trickles"])
@pytest.mark.parametrize(
    "start", [b"GET /health HTTP/1.1\r\nHost: te", post(999)], ids=["headers", "body"]
)
def test_a_request_that_does_not_arrive_gets_408(impatient, start, trickles):
    with connect(impatient) as client:
        client.sendall(HEALTH)
        assert read_reply(client)[0] == 200
        client.sendall(start)
        if trickles:
            trickle(client)
        status, reply = read_reply(client)
        assert (status, reply["error"]["code"]) == (408, "timeout")
        wait_until(lambda: not is_served(client))


def test_half_a_pipelined_request_gets_408(impatient):
    with connect(impatient) as client:
        client.sendall(HEALTH + HEALTH[:-9])
        replies = b"".join(iter(lambda: client.recv(4096), b""))
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"408"]


def test_a_body_that_trickles_on_after_its_refusal_is_cut_off(impatient):
    with connect(impatient) as client:
        client.sendall(post(999, "/missing"))
        assert read_reply(client)[0] == 404
        trickle(client)
        wait_until(lambda: not is_served(client))


def test_slow_uploads_long_replies_and_idle_connections_outlast_the_timeout(impatient, stream):
    stream.say("Hi", then=None)
    with connect(impatient) as idle, connect(impatient) as waiting, connect(impatient) as uploading:
        idle.sendall(HEALTH)
        assert read_reply(idle)[0] == 200
        waiting.sendall(request({"prompt": "Hello"}))
        uploading.sendall(post(2**23, "/tokenize") + b'{"prompt": "a"}')
        left = 2**23 - 15
        for _ in range(2):  # Two whole timeouts pass, as these connections show.
            with connect(impatient) as silent:
                while not select.select([silent], [], [], TIMEOUT / 10)[0]:
                    left -= uploading.send(b" " * 4096)
        uploading.sendall(b" " * left)
        assert read_reply(uploading)[0] == 200
        idle.sendall(HEALTH)
        assert read_reply(idle)[0] == 200
        assert stream.live == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_stops_reading_is_dropped(impatient, stream, streamed):
    stream.say("Hi", then=None if streamed else END)
    with connect(impatient) as client:
        client.sendall(request(FLOOD | {"stream": streamed}))
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not is_served(client))
    wait_until(lambda: stream.live == 0)


def test_a_client_that_stops_reading_blocks_nobody(patient, stream):
    stream.say("Hi", then=None)
    with connect(patient) as client:
        client.sendall(request(FLOOD | {"stream": True}))
        wait_until(lambda: b"data:" in client.recv(4096, socket.MSG_PEEK))
        assert patient.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
        assert is_served(client)


@pytest.mark.parametrize(
    "head",
    [
        lambda: b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 2**25,
        lambda: b"GET /health HTTP/1.1\r\nCookie: " + b"a" * MAX_HEADER_BYTES,
        lambda: b"GET /health HTTP/1.1" + b"\r\na: b" * 2**20,
        lambda: b"GET /" + b"a" * 2**20 + b" HTTP/1.1",
    ],
    ids=["32 MB", "just over", "many", "URL"],
)
def test_large_headers_get_431(patient, head):
    with connect(patient) as client:
        client.sendall(head() + b"\r\n\r\n")
        status, reply = read_reply(client)
    assert (status, reply["error"]["code"]) == (431, "headers_too_large")


def test_headers_within_the_limit_pass_however_many_requests_have_them(patient):
    for _ in range(3):
        assert patient.get("/health", headers={"cookie": "a" * (MAX_HEADER_BYTES - 500)}).is_success


@pytest.mark.parametrize(
    "excess",
    [
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 2**20,
        HEALTH * 2 * MAX_PIPELINED_REQUESTS,
    ],
    ids=["trailers", "pipelined requests"],
)
def test_other_things_that_would_pile_up_end_the_connection(patient, excess):
    with connect(patient) as client:
        client.sendall(HEALTH)
        assert read_reply(client)[0] == 200
        with contextlib.suppress(ConnectionError):
            client.sendall(excess)
        wait_until(lambda: not is_served(client))


def test_what_is_not_http_gets_an_error_in_the_usual_shape(patient):
    with connect(patient) as client:
        client.sendall(b"\x16\x03\x01 a TLS handshake")
        status, reply = read_reply(client)
    assert (status, reply["error"]["code"]) == (400, "invalid_request")
