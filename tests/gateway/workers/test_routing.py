import math
import random
from collections import Counter
from types import SimpleNamespace

from replique.gateway.workers import routing
from replique.gateway.workers.routing import Router, prefix_keys


def workers(count):
    return [SimpleNamespace(address=f"worker-{index}:1", load=0) for index in range(count)]


def prompt(seed, length=200):
    return random.Random(seed).choices(range(50_000), k=length)


def route(router, tokens, candidates):
    keys = prefix_keys(tokens)
    chosen = router.choose(keys, candidates)
    router.remember(keys, chosen.address)
    return chosen


def test_separate_gateways_agree_on_a_prefix_and_spread_different_ones():
    fleet = workers(4)
    homes = [route(Router(1.25), prompt(seed), fleet).address for seed in range(400)]
    longer = [
        route(Router(1.25), [*prompt(seed), 1, 2], fleet[::-1]).address for seed in range(400)
    ]
    assert homes == longer
    assert min(Counter(homes)[worker.address] for worker in fleet) > 60


def test_a_leaving_worker_moves_only_its_own_prefixes():
    fleet = workers(5)
    for seed in range(200):
        home = route(Router(1.25), prompt(seed), fleet)
        assert home is fleet[0] or route(Router(1.25), prompt(seed), fleet[1:]) is home


def test_a_popular_prefix_spills_over_at_the_load_bound():
    fleet, router = workers(4), Router(1.25)
    for sent in range(1, 201):
        route(router, prompt(0), fleet).load += 1
        assert max(worker.load for worker in fleet) <= math.ceil(1.25 * sent / 4)


def test_chats_that_share_a_system_prompt_return_to_their_own_workers():
    fleet, router = workers(4), Router(1.25)
    chats = [prompt(0, 1000) + prompt(seed) for seed in range(1, 21)]
    homes = []
    for chat in chats:
        homes.append(route(router, chat, fleet))
        homes[-1].load += 1
    assert len({home.address for home in homes}) > 2
    for worker in fleet:
        worker.load = 0
    assert [route(router, chat + prompt(99), fleet) for chat in chats] == homes


def test_a_short_prompt_goes_to_the_least_loaded_worker():
    fleet = workers(3)
    fleet[0].load = fleet[2].load = 1
    assert route(Router(1.25), [1, 2, 3], fleet) is fleet[1]


def test_a_salt_changes_every_key():
    assert not set(prefix_keys(prompt(0))) & set(prefix_keys(prompt(0), "tenant"))


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "REMEMBERED_BLOCKS", 3)
    fleet, router, keys = workers(2), Router(1.25), prefix_keys(prompt(0))
    (other,) = [worker for worker in fleet if worker is not router.choose(keys, fleet)]
    router.remember(keys, other.address)
    assert router.choose(keys, fleet) is other
    router.remember(prefix_keys(prompt(1)), other.address)
    assert router.choose(keys, fleet) is not other
