"""Compiles constraints to token masks. docs/grammar.md describes how.

tokens/     the token trie, and the numba loops that walk it
automata/   lazy DFAs over characters, for patterns and numbers
frames/     the pushdown automaton whose terminals they are
schema/     JSON Schema, compiled to its rules
ebnf/       Lark and GBNF grammars, each compiled to one rule
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replique.grammar_service.protocol.version import GRAMMAR_VERSION

if TYPE_CHECKING:
    from replique.grammar_service.compiler.cache import Cache
    from replique.grammar_service.compiler.compiler import GrammarCompiler
    from replique.grammar_service.compiler.limits import Limits
    from replique.grammar_service.compiler.matcher import Matcher

__all__ = ["GRAMMAR_VERSION", "Cache", "GrammarCompiler", "Limits", "Matcher"]

# Loaded on first use, so that reading a limit or the version does not import numba.
_MODULES = {
    "Cache": "cache",
    "GrammarCompiler": "compiler",
    "Limits": "limits",
    "Matcher": "matcher",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
