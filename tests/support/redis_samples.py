"""What a pod left in Redis, kept for each stored format so that later releases are tried on it.

`python -m tests.support.redis_samples` records the current format.
"""

import json

import redis

from replique.grammar_service.store import FORMAT_VERSION
from tests.support.masks import compiler, connected, people
from tests.support.mesh import REPO, start_grammar, start_redis

NAME = "sample"

_FOLDER = REPO / "tests/grammar_service/samples"
PATHS = sorted(_FOLDER.glob("redis-*.json"))


def path_of(version):
    return _FOLDER / f"redis-{version}.json"


def restore(path, client):
    sample = json.loads(path.read_text())
    for key, value in sample["strings"].items():
        client.set(key, bytes.fromhex(value))
    for key, fields in sample["hashes"].items():
        for field, value in fields.items():
            client.hset(key, bytes.fromhex(field), bytes.fromhex(value))
    return sample


def record():
    spec, strings, hashes = people(NAME), {}, {}
    with start_redis() as server, start_grammar(f"--redis-url=redis://{server.address}") as pod:
        with connected(pod) as decoder:
            decoder.start(spec, length=30)
            decoder.finish()
        pod.terminate()
        client = redis.Redis("127.0.0.1", server.port)
        for key in sorted(map(bytes.decode, client.keys())):
            if client.type(key) == b"string":
                strings[key] = client.get(key).hex()
            else:
                fields = sorted(client.hgetall(key).items())
                hashes[key] = {field.hex(): value.hex() for field, value in fields}
    sample = {"format": FORMAT_VERSION, "grammar": compiler().grammar_key(spec)}
    text = json.dumps(sample | {"strings": strings, "hashes": hashes}, indent=1)
    path_of(FORMAT_VERSION).write_text(text + "\n")


if __name__ == "__main__":
    record()
