"""Constraints in, token masks out. docs/grammar.md describes how.

tokens/     the vocabulary as a trie, and the compiled loops that walk it
automata/   lazy automata over characters, for patterns and numbers
frames/     the stack machine that joins them
schema/     JSON Schema, reduced to frames
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replique.grammar_service.compiler.cache import Cache
    from replique.grammar_service.compiler.compiler import GrammarCompiler
    from replique.grammar_service.compiler.limits import Limits
    from replique.grammar_service.compiler.matcher import Matcher
    from replique.grammar_service.protocol.version import GRAMMAR_VERSION

__all__ = ["GRAMMAR_VERSION", "Cache", "GrammarCompiler", "Limits", "Matcher"]

# Loaded on first use, so that reading a limit or the version does not import numba.
_HOMES = {
    "GRAMMAR_VERSION": "version",
    "Cache": "cache",
    "GrammarCompiler": "compiler",
    "Limits": "limits",
    "Matcher": "matcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
