import socket

import pytest

from replique.errors import StartupError
from replique.runtime.discovery import Endpoint, Resolver, join_address, listen_on, split_address


@pytest.mark.parametrize("address", ["127.0.0.1:0", "pods.svc:50052", "[::1]:65535"])
def test_addresses_split_and_join(address):
    assert join_address(*split_address(address)) == address


@pytest.mark.parametrize("text", ["", "8000", ":8000", "host", "host:x", "h:65536", "http://h:1"])
def test_other_text_is_not_an_address(text):
    with pytest.raises(StartupError, match="HOST:PORT"):
        split_address(text)


def test_busy_port_is_named():
    with listen_on("127.0.0.1:0") as first:
        address = join_address(*first.getsockname())
        with pytest.raises(StartupError, match=f"{address} .address already in use"):
            listen_on(address)


def test_two_names_for_one_service_count_once():
    (endpoint,) = Resolver(["localhost:9", "127.0.0.1:9"]).resolve()
    assert endpoint.address == "127.0.0.1:9"


def test_outage_of_dns_keeps_the_last_answer_but_a_removed_name_does_not(monkeypatch):
    both = [(socket.AF_INET, 0, 0, "", (f"127.0.0.{last}", 9)) for last in (1, 2)]
    answers = [
        [*both, (socket.AF_INET6, 0, 0, "", ("::1", 9, 0, 0))],
        socket.gaierror(socket.EAI_AGAIN, "temporary failure"),
        socket.gaierror(socket.EAI_NONAME, "no such name"),
    ]

    def getaddrinfo(*_, **__):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    resolver = Resolver(["pods:9"])
    pods = {Endpoint("127.0.0.1:9", "pods"), Endpoint("127.0.0.2:9", "pods")}
    assert [resolver.resolve() for _ in range(3)] == [pods, pods, set()]
