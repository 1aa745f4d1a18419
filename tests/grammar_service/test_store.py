"""The entries in a real Redis."""

import shutil
import subprocess

import pytest
import redis

from replique.errors import StartupError
from replique.grammar_service.stats import Stats
from replique.grammar_service.store import FORMAT_VERSION, MAX_STATES, RedisStore
from tests.support import redis_samples
from tests.support.masks import VOCABULARY
from tests.support.mesh import free_port, start_redis

STATES = {b"first": b"mask one", b"second": b"mask two"}
KEY = "replique:1:grammar:abc"


@pytest.fixture(scope="module")
def server():
    with start_redis("--requirepass", "p@ss") as service:
        yield service


@pytest.fixture
def client(server):
    with redis.Redis("127.0.0.1", server.port, password="p@ss") as connection:
        connection.flushall()
        yield connection


@pytest.fixture
def stats():
    return Stats()


@pytest.fixture
def store(server, client, stats):
    return RedisStore(f"redis://:p%40ss@{server.address}", 100, stats)


def test_entries_are_versioned_and_expire_unless_used(store, client):
    store.save_vocabulary(VOCABULARY)
    store.save_states({"abc": STATES})
    keys = sorted(key.decode() for key in client.scan_iter())
    assert keys == [KEY, f"replique:1:vocabulary:{VOCABULARY.digest}"]
    assert all(50 < client.ttl(key) <= 100 and client.expire(key, 20) for key in keys)
    assert store.load_vocabulary(VOCABULARY.digest) == VOCABULARY
    assert store.load_states("abc") == STATES
    assert all(client.ttl(key) > 50 for key in keys)


def test_committed_sample_of_this_format_is_read_whole(store, client):
    sample = redis_samples.restore(redis_samples.path_of(FORMAT_VERSION), client)
    [states] = sample["hashes"].values()
    assert store.load_vocabulary(VOCABULARY.digest) == VOCABULARY
    assert {state.hex() for state in store.load_states(sample["grammar"])} == set(states)


def test_any_changed_byte_is_noticed(store, client, stats):
    store.save_states({"abc": STATES})
    sealed = client.hget(KEY, b"first")
    flipped = [
        sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :] for at in range(len(sealed))
    ]
    for value in (*flipped, sealed[:-1], b""):
        client.hset(KEY, b"first", value)
        assert store.load_states("abc") == {b"second": b"mask two"}
    assert (stats.redis_corrupt_entries, stats.redis_errors) == (len(sealed) + 2, 0)


def test_sound_entry_in_the_wrong_place_is_rejected(store, client):
    store.save_states({"abc": STATES})
    client.hset(KEY, b"first", client.hget(KEY, b"second"))
    client.copy(KEY, "replique:1:grammar:other")
    assert store.load_states("abc") == {b"second": b"mask two"}
    assert store.load_states("other") == {}


def test_key_of_the_wrong_type_is_replaced(store, client, stats):
    client.set(KEY, "text")
    client.rpush(f"replique:1:vocabulary:{VOCABULARY.digest}", "list")
    assert not store.load_states("abc")
    assert not store.load_vocabulary(VOCABULARY.digest)
    store.save_states({"abc": STATES})
    store.save_vocabulary(VOCABULARY)
    assert store.load_states("abc") == STATES
    assert store.load_vocabulary(VOCABULARY.digest) == VOCABULARY
    assert stats.redis_errors == 0


def test_grammar_entry_stops_growing(store, client):
    for batch in range(3):
        store.save_states({"abc": {b"%d %d" % (batch, state): b"" for state in range(700)}})
    assert client.hlen(KEY) == MAX_STATES


def test_wrong_password_costs_one_error_and_is_not_logged(server, stats, caplog):
    store = RedisStore(f"redis://:hunter2@{server.address}", 100, stats)
    assert store.load_states("abc") == store.load_states("abc") == {}
    assert stats.redis_errors == 1
    assert "Redis failed" in caplog.text
    assert "hunter2" not in str([vars(record) for record in caplog.records])


@pytest.mark.parametrize(
    "url", ["127.0.0.1:6379", "redis://:hunter2@127.0.0.1:port", "redis://127.0.0.1?colour=red"]
)
def test_malformed_url_stops_start_up_without_being_quoted(url, stats):
    with pytest.raises(StartupError, match="Redis URL") as refusal:
        RedisStore(url, 100, stats)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_by_url_checks_the_certificate(tmp_path, stats):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    tls = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key)
    with start_redis(*tls, "--tls-auth-clients", "no"):
        trusting = RedisStore(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}", 100, stats)
        trusting.save_states({"abc": STATES})
        assert trusting.load_states("abc") == STATES
        assert RedisStore(f"rediss://127.0.0.1:{port}", 100, stats).load_states("abc") == {}
