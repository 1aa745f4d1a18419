"""Pods that come, go and misbehave under open sessions."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from replique.errors import UnavailableError
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.inference.masks.remote import MAX_LOST_PODS, RemoteMasks
from replique.proto import grammar_pb2, grammar_pb2_grpc
from replique.runtime.discovery import Endpoint, Resolver
from replique.runtime.rpc import Security
from tests.support.masks import SPECS, VOCABULARY, Decoder, connected, people, wait_for_streams
from tests.support.mesh import start_grammar, wait_until

SESSIONS = "replique_grammar_sessions"


@pytest.fixture(scope="module")
def pair():
    """They drain for longer than a test waits, so one that exits had no work left."""
    start = partial(start_grammar, "--drain-timeout=900", wait=False)
    with start() as first, start() as second:
        yield first.wait_ready(), second.wait_ready()


@pytest.fixture
def pods(pair):
    for pod in pair:
        if pod.process.poll() is not None:
            pod.restart()
    return pair


def begin(decoder):
    for spec in SPECS * 2:
        decoder.start(spec, length=120)
    decoder.run_to(15)


def test_paused_pod_is_dropped_and_taken_back(pods):
    with connected(*pods, drafting=True, heartbeat_timeout=1.5) as decoder:
        begin(decoder)
        pods[0].pause()
        try:
            decoder.finish()
            assert len(decoder.source.pods.usable()) == 1
        finally:
            pods[0].resume()
        wait_for_streams(decoder.source, 2)
        wait_until(lambda: pods[0].metric(SESSIONS) == 0)


def test_killed_pod_changes_no_mask_and_gets_its_share_when_it_is_back(pods):
    with connected(*pods, drafting=True) as decoder:
        begin(decoder)
        assert pods[0].metric(SESSIONS) > 0
        pods[0].kill()
        decoder.finish()

        for _ in range(4):
            decoder.start(people(), length=300)
        decoder.run_to(1)
        pods[0].restart()
        wait_for_streams(decoder.source, 2)
        for _ in range(6):
            decoder.start(people(), length=300)
        decoder.run_to(1)
        assert [pod.metric(SESSIONS) for pod in pods] == [5, 5]
        decoder.finish()


def test_draining_pod_hands_its_sessions_over_and_exits(pods):
    with connected(*pods) as decoder:
        begin(decoder)
        pods[0].process.terminate()
        wait_for_streams(decoder.source, 1)
        decoder.run_until(lambda: pods[0].process.poll() is not None)
        assert pods[0].process.returncode == 0
        decoder.run_to(20)
        wait_until(lambda: decoder.step() or pods[1].metric(SESSIONS) == len(decoder.live))
        assert decoder.live
        decoder.finish()


def test_only_pod_finishes_its_sessions_as_it_drains_and_is_awaited_when_it_restarts(pair):
    pod = pair[1]
    with connected(pod) as decoder:
        begin(decoder)
        pod.process.terminate()
        wait_until(lambda: not decoder.source.available())
        decoder.finish()
        assert pod.process.wait(120) == 0

        decoder.start(people())
        decoder.step()
        pod.restart()
        decoder.finish()


def test_sessions_follow_a_name_to_its_new_pods(pods, monkeypatch):
    listed = [pods[0]]
    monkeypatch.setattr("replique.inference.masks.pods.POLL_SECONDS", 0.05)
    monkeypatch.setattr(
        Resolver, "resolve", lambda _: frozenset(Endpoint(pod.address, "pods") for pod in listed)
    )
    with connected(pods[0]) as decoder:
        begin(decoder)
        listed[:] = [pods[1]]
        wait_until(
            lambda: (
                [each.endpoint.address for each in decoder.source.pods.usable()]
                == [pods[1].address]
            )
        )
        decoder.run_until(lambda: pods[0].metric("replique_grammar_streams") == 0)
        assert decoder.live
        decoder.finish()


def test_full_pod_sends_sessions_elsewhere_and_the_secret_is_checked(pods):
    secret = Security("swordfish")
    with start_grammar("--grammar-max-sessions=1", "--rpc-secret=swordfish") as small:
        with connected(small, pods[1], security=secret) as decoder:
            for _ in range(6):
                decoder.start(people(), length=300)
            decoder.run_to(1)
            assert [small.metric(SESSIONS), pods[1].metric(SESSIONS)] == [1, 5]
            decoder.finish()
        assert "secret" in str(failure_with(small.address))


def failure_with(address):
    """How a session fails, once the pod at `address` has been tried."""
    source = RemoteMasks(VOCABULARY, 8, lambda: None, addresses=[address], pod_timeout=0.5)
    try:
        wait_until(lambda: source.pods.last_error.startswith(address))
        assert not source.available()
        return first_error(source)
    finally:
        source.shutdown()


def first_error(source):
    decoder = Decoder(source)
    session = decoder.start(people())
    decoder.run_until(lambda: decoder.errors)
    assert isinstance(decoder.errors[session], UnavailableError)
    return decoder.errors[session]


@contextlib.contextmanager
def faulty_pod(version=GRAMMAR_VERSION, reply=None):
    """Shakes hands, then answers the first calls with `reply` and ends the stream."""
    calls = []

    class Servicer:
        def Masks(self, requests, context):
            next(requests)
            yield grammar_pb2.PodMessage(welcome={"grammar_version": version})
            for message in requests:
                calls.append(message)
                yield grammar_pb2.PodMessage(answers=reply)
                return

    server = grpc.server(ThreadPoolExecutor(4))
    grammar_pb2_grpc.add_GrammarServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", calls
    finally:
        server.stop(0).wait()


def test_sessions_fail_when_no_pod_can_be_had():
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{nobody_listens.getsockname()[1]}"
        assert f"No grammar pod could be had for 0.5 s ({address}" in str(failure_with(address))


def test_pod_of_another_grammar_version_is_refused():
    with faulty_pod(version="0") as (address, calls):
        assert "it has grammar version '0'" in str(failure_with(address))
        assert not calls


@pytest.mark.parametrize("reply", [None, {"sessions": [0], "slots": [3]}])
def test_call_that_brings_pods_down_is_not_retried_for_ever(reply):
    with faulty_pod(reply=reply) as (address, calls):
        source = RemoteMasks(VOCABULARY, 8, lambda: None, addresses=[address])
        try:
            assert "in a row" in str(first_error(source))
        finally:
            source.shutdown()
        assert len(calls) == MAX_LOST_PODS
