"""`replique grammar --listen HOST:PORT [--redis-url URL]`"""

from argparse import Namespace

from replique.cli import service as shared
from replique.cli.parser import Parser
from replique.grammar_service.config import GrammarServiceConfig
from replique.grammar_service.protocol.limits import MAX_MESSAGE_BYTES
from replique.runtime.build_caches import use_build_caches
from replique.settings.flags import Flag, address, build, count, number_between
from replique.settings.model import LIMIT_FLAGS, limits

_DEFAULTS = GrammarServiceConfig()

POD_FLAGS = (
    Flag(
        "--redis-url",
        "Share masks between pods through this Redis: redis://[:PASSWORD@]HOST:PORT, or rediss:// "
        "for TLS.",
        variable="REPLIQUE_REDIS_URL",
    ),
    Flag(
        "--redis-ttl", "Seconds that Redis keeps an entry.", number_between(1), _DEFAULTS.redis_ttl
    ),
    Flag(
        "--grammar-max-sessions",
        "Constrained requests that one pod holds at once.",
        count,
        _DEFAULTS.max_sessions,
        setting="max_sessions",
    ),
    Flag(
        "--grammar-session-bytes",
        "Memory for the grammars and waiting calls of one pod's open sessions.",
        count,
        _DEFAULTS.session_bytes,
        setting="session_bytes",
    ),
    Flag(
        "--grammar-max-vocabularies",
        "Tokenizers that one pod holds at once.",
        count,
        _DEFAULTS.max_vocabularies,
        setting="max_vocabularies",
    ),
    *LIMIT_FLAGS,
)
_LISTEN = Flag("--listen", "The HOST:PORT to serve gRPC on.", address, "127.0.0.1:50052")


def add_arguments(parser: Parser) -> None:
    parser.add_flags("pod", (_LISTEN, *POD_FLAGS))
    parser.add_flags("process", (*shared.PROCESS_FLAGS, *shared.RPC_SERVER_FLAGS))


def run(arguments: Namespace) -> int:
    use_build_caches()
    with shared.service("grammar", arguments, arguments.listen) as service:
        service.warn_if_exposed(arguments.rpc_secret, shared.RPC_SECRET)
        config = build(GrammarServiceConfig, arguments, limits=limits(arguments))
        service.run(_serve(service, config))
    return 0


async def _serve(service: shared.Service, config: GrammarServiceConfig) -> None:
    from replique.grammar_service.server import serve_grammar
    from replique.runtime.rpc import RpcServer

    server = RpcServer(
        service.release_port(), service.security, service.announce_ready, MAX_MESSAGE_BYTES
    )
    await serve_grammar(server, config, service.registry, service.stopping)
