"""Addresses: reading them, listening on them, and following the machines behind a DNS name."""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from replique.errors import StartupError

POLL_SECONDS = 2.0

logger = logging.getLogger(__name__)


class Endpoint(NamedTuple):
    """One running service."""

    address: str
    """`IP:PORT`."""
    host: str
    """The name that it was found under, which its TLS certificate must bear."""


def split_address(address: str) -> tuple[str, int]:
    """The parts of `HOST:PORT` or `[IPV6]:PORT`."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:9000.")
    return host.strip("[]"), int(port)


def server_url(text: str) -> str:
    """A server's root, from its address or from the base URL that an OpenAI client takes."""
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_on(address: str, *, reuse_port: bool = False) -> socket.socket:
    """A listening socket, or a `StartupError` that says what is in the way."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
        listener.bind((host, port))
        listener.listen(4096)
    except (OSError, TypeError) as error:
        listener.close()
        reason = str(getattr(error, "strerror", None) or error).lower()
        raise StartupError(
            f"Cannot listen on {address} ({reason}); choose another port or host."
        ) from error
    return listener


class Resolver:
    """Follows the services behind some addresses.

    A healthy gRPC channel never looks its name up again, so callers poll this and keep a channel
    for each endpoint.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        self._found: dict[tuple[str, int], list[Endpoint]] = {
            split_address(address): [] for address in addresses
        }

    def resolve(self) -> frozenset[Endpoint]:
        """Ask DNS now, which blocks."""
        for host, port in self._found:
            try:
                self._found[host, port] = _look_up(host, port)
            except (OSError, UnicodeError) as error:
                logger.debug("name not resolved", extra={"host": host, "reason": str(error)})
                # A failure of DNS itself says nothing about the services.
                if getattr(error, "errno", None) == socket.EAI_NONAME:
                    self._found[host, port] = []
        # Two names for one service must not count it twice.
        unique = {found.address: found for group in self._found.values() for found in group}
        return frozenset(unique.values())


async def discover(
    addresses: Sequence[str], interval: float = POLL_SECONDS
) -> AsyncGenerator[frozenset[Endpoint], None]:
    """Yield the endpoints behind `addresses` at once, and again whenever they change."""
    resolver = Resolver(addresses)
    reported = None
    while True:
        if (endpoints := await asyncio.to_thread(resolver.resolve)) != reported:
            reported = endpoints
            yield endpoints
        await asyncio.sleep(interval)


def _look_up(host: str, port: int) -> list[Endpoint]:
    records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A dual-stack service has a record of each family.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    return [Endpoint(join_address(str(record[4][0]), port), host) for record in records]
