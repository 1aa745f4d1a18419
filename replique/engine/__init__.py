"""Generation in the caller's own process, with no server."""

from replique.engine.engine import Engine

__all__ = ["Engine"]
