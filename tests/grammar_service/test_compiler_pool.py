"""Real pods sharing a real Redis, in health and otherwise."""

import pytest
import redis

from replique.grammar_service.store import FORMAT_VERSION
from tests.support import redis_samples
from tests.support.masks import compiler, connected, people, statements
from tests.support.mesh import start_grammar, start_redis, wait_until

REUSED = "replique_grammar_redis_reused_masks_total"
LOOKUPS = "replique_grammar_redis_lookups_total"
ERRORS = "replique_grammar_redis_errors_total"


@pytest.fixture(scope="module")
def server():
    with start_redis() as service:
        yield service


@pytest.fixture
def client(server):
    with redis.Redis("127.0.0.1", server.port) as connection:
        yield connection


@pytest.fixture(scope="module")
def pods(server):
    flag = f"--redis-url=redis://{server.address}"
    with start_grammar(flag, wait=False) as first, start_grammar(flag, wait=False) as second:
        yield first.wait_ready(), second.wait_ready()


def key_of(spec):
    return f"replique:{FORMAT_VERSION}:grammar:{compiler().grammar_key(spec)}"


def serve(pod, name, client=None, await_fetch=False, spec=people):
    """Check every mask of a session under a grammar that `name` makes new.

    With `client`, wait until the pod has published all of it, and return the grammar's key.
    A pod does not wait long for Redis, so on a busy machine only `await_fetch` makes reuse sure.
    """
    with connected(pod) as decoder:
        lookups = pod.metric(LOOKUPS, kind="grammar")
        decoder.start(spec(name), length=60)
        if await_fetch:
            decoder.run_to(1)
            wait_until(lambda: pod.metric(LOOKUPS, kind="grammar") > lookups)
        decoder.finish()
        if client:  # A pod publishes in order, so a later grammar shows that it has caught up.
            decoder.start(later := spec(f"after {name}"), length=1)
            decoder.finish()
            wait_until(lambda: client.exists(key_of(later)))
    return client and key_of(spec(name))


def test_second_pod_reuses_the_first_ones_vocabulary_and_masks(pods, client):
    first, second = pods
    serve(first, "shared", client)
    serve(second, "shared", await_fetch=True)
    assert first.metric(REUSED) == 0
    assert second.metric(REUSED) > 0
    assert second.metric(LOOKUPS, kind="vocabulary", result="hit") == 1
    computed = [pod.metric("replique_grammar_redis_missed_masks_total") for pod in pods]
    assert computed[1] < computed[0]


def test_second_pod_reuses_the_masks_of_a_lark_grammar(pods, client):
    serve(pods[0], "shared", client, spec=statements)
    before = pods[1].metric(REUSED)
    serve(pods[1], "shared", await_fetch=True, spec=statements)
    assert pods[1].metric(REUSED) > before


def test_restarted_pod_reuses_what_it_published_as_it_stopped(pods):
    serve(pods[0], "restarted")
    assert pods[0].terminate() == 0
    serve(pods[0].restart(), "restarted", await_fetch=True)
    assert pods[0].metric(REUSED) > 0


def test_entries_swapped_between_states_change_no_mask(pods, client):
    key = serve(pods[0], "swapped", client)
    states, masks = zip(*client.hgetall(key).items(), strict=True)
    client.hset(key, mapping=dict(zip(states, masks[1:] + masks[:1], strict=True)))
    serve(pods[1], "swapped", await_fetch=True)
    assert pods[1].metric("replique_grammar_redis_corrupt_entries_total") >= len(states) > 1


@pytest.mark.parametrize("path", redis_samples.PATHS, ids=lambda path: path.stem)
def test_entries_of_any_release_are_used_or_missed_but_change_no_mask(pods, client, path):
    """If masks differ here, the compiler has changed what it shares: raise its revision."""
    pod = pods[1].restart()
    client.flushall()
    sample = redis_samples.restore(path, client)
    is_readable = sample["format"] == FORMAT_VERSION
    is_current = sample["grammar"] == compiler().grammar_key(people(redis_samples.NAME))
    serve(pod, redis_samples.NAME, await_fetch=True)
    assert pod.metric(LOOKUPS, kind="vocabulary", result="hit") == is_readable
    assert (pod.metric(REUSED) > 0) == (is_readable and is_current)
    assert pod.metric("replique_grammar_redis_corrupt_entries_total") == pod.metric(ERRORS) == 0


def test_flushed_slow_and_dead_redis_change_no_mask(pods, server, client):
    pod = pods[0]
    with connected(pod) as decoder:
        for index, fault in enumerate([client.flushall, server.pause, server.kill]):
            decoder.start(people(f"before fault {index}"), length=60)
            decoder.run_to(20)
            errors = pod.metric(ERRORS)
            fault()
            decoder.start(people(f"after fault {index}"), length=60)
            decoder.finish()
            if fault == server.pause:
                wait_until(lambda errors=errors: pod.metric(ERRORS) > errors)
    serve(pods[1].restart(), "without Redis")

    server.restart()
    attempts = iter(range(1000))
    wait_until(lambda: serve(pod, f"recovered {next(attempts)}") or client.keys())
    assert "Traceback" not in pod.log()
