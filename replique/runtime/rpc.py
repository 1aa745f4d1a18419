"""gRPC servers and channels, set up alike for every service."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from replique.errors import StartupError
from replique.runtime.discovery import Endpoint, join_address, listen_on, split_address

MAX_MESSAGE_BYTES = 256 * 2**20

_HEALTH_SERVICE = "grpc.health.v1.Health"
_HEALTH_POLL_SECONDS = 0.25
_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or two servers share a port silently.
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),  # Or quiet streams are dropped.
)
_CHANNEL_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # A proxy set for downloads must not carry our traffic.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a dead connection.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)


@dataclass(frozen=True, slots=True)
class Security:
    """Authentication and TLS between services. The default has neither."""

    secret: str | None = field(default=None, repr=False)
    """Every call but a health check must carry it."""
    tls_cert: Path | None = None
    """With `tls_key`, makes a server speak TLS."""
    tls_key: Path | None = None
    tls_ca: Path | None = None
    """Makes channels speak TLS, and trust this authority."""

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise StartupError("TLS needs both a certificate and its key; give both or neither.")
        if self.secret and not (self.secret.isascii() and self.secret.isprintable()):
            raise StartupError("The shared secret must be printable ASCII; choose another.")
        for path in (self.tls_cert, self.tls_key, self.tls_ca):
            if path is not None:
                _read_pem(path)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Pass this as `metadata=` on every call."""
        return (("authorization", f"Bearer {self.secret}"),) if self.secret else ()


def open_channel(target: Endpoint | str, security: Security) -> grpc.aio.Channel:
    """A channel to one service, bound to the running event loop. It connects on first use."""
    return _open(grpc.aio, target, security)


def open_blocking_channel(target: Endpoint | str, security: Security) -> grpc.Channel:
    """The same for a thread with no event loop."""
    return _open(grpc, target, security)


class RpcServer:
    """A server with standard health and reflection. Build it inside the loop that will run it."""

    def __init__(
        self,
        listen: str,
        security: Security,
        on_start: Callable[[], None] = lambda: None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._on_start = on_start
        # gRPC would report a busy port in several lines of its own.
        listen_on(listen).close()
        guards = [_SecretGuard(security.secret)] if security.secret else []
        options = dict(_SERVER_OPTIONS) | {"grpc.max_receive_message_length": max_message_bytes}
        self.grpc = grpc.aio.server(interceptors=guards, options=list(options.items()))
        """Add servicers to this before `start`."""
        try:
            port = self._bind(listen, security)
        except RuntimeError as error:
            raise StartupError(
                f"Cannot serve on {listen}; check the port, and the TLS files if any."
            ) from error
        self.address = join_address(split_address(listen)[0], port)
        """With the real port, where port 0 was asked for."""

    async def start(self, service: str, healthy: Callable[[], bool]) -> None:
        """Serve `service`, a full protobuf name. Each health check asks `healthy`."""
        health_pb2_grpc.add_HealthServicer_to_server(_Health(service, healthy), self.grpc)
        names = (service, _HEALTH_SERVICE, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.grpc)
        await self.grpc.start()
        self._on_start()

    async def stop(self, grace: float = 0) -> None:
        """Refuse new calls, and cancel those still open after `grace` seconds."""
        await self.grpc.stop(grace)

    def _bind(self, listen: str, security: Security) -> int:
        if security.tls_cert is None or security.tls_key is None:
            return self.grpc.add_insecure_port(listen)
        pair = (_read_pem(security.tls_key), _read_pem(security.tls_cert))
        return self.grpc.add_secure_port(listen, grpc.ssl_server_credentials([pair]))


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Calls `healthy` on every check, since a hung step loop could not update a stored status."""

    def __init__(self, service: str, healthy: Callable[[], bool]) -> None:
        self._services = ("", service)
        self._healthy = healthy

    async def Check(self, request: Any, context: grpc.aio.ServicerContext) -> Any:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return self._status(request.service)

    async def List(self, request: Any, context: grpc.aio.ServicerContext) -> Any:
        """Only newer releases of the protocol have it."""
        statuses = {service: self._status(service) for service in self._services}
        return health_pb2.HealthListResponse(statuses=statuses)

    async def Watch(self, request: Any, context: grpc.aio.ServicerContext) -> AsyncIterator[Any]:
        reported = None
        while True:
            if (status := self._status(request.service)) != reported:
                reported = status
                yield status
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _status(self, service: str) -> Any:
        if service not in self._services:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        status = "SERVING" if self._healthy() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


class _SecretGuard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, secret: str) -> None:
        self._expected = f"Bearer {secret}".encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        offered = dict(details.invocation_metadata).get("authorization", "").encode()
        is_probe = details.method.startswith(f"/{_HEALTH_SERVICE}/")
        if is_probe or hmac.compare_digest(offered, self._expected):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the shared secret is missing or wrong")


def _open(api: ModuleType, target: Endpoint | str, security: Security) -> Any:
    if isinstance(target, str):
        target = Endpoint(target, split_address(target)[0])
    if security.tls_ca is None:
        return api.insecure_channel(target.address, _CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(_read_pem(security.tls_ca))
    options = (*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", target.host))
    return api.secure_channel(target.address, credentials, options)


def _read_pem(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check the path.") from error
    if b"-----BEGIN " not in content:
        raise StartupError(f"{path} is not a PEM file; convert it with openssl.")
    return content
