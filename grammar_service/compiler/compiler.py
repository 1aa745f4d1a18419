"""Compiles constraints for one vocabulary."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from replique.core.constraints import Choice, Ebnf, GrammarSpec, JsonSchema, Regex
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.frames.lexicon import Lexicon
from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.stacks import Scanner
from replique.grammar_service.compiler.grammar import Grammar
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.matcher import Matcher
from replique.grammar_service.compiler.scan_exchange import ScanExchange
from replique.grammar_service.compiler.thinking import ThinkingMatcher
from replique.grammar_service.compiler.tokens.sets import MaskBuilder
from replique.grammar_service.compiler.tokens.trie import Trie
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.runtime.build_caches import use_build_caches
from replique.runtime.hub import resolve_model


class CompilerStats(NamedTuple):
    """Scans computed here, and scans taken from other pods. Counted only while they are shared."""

    masks_computed: int
    masks_imported: int


class GrammarCompiler:
    """Thread-safe. Everything that it caches stays within the cache's budget."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        limits: Limits | None = None,
        cache: Cache | None = None,
        record: bool = False,
    ) -> None:
        """Compilers may share a `cache`. With `record`, call `export_scans` now and then."""
        self.vocabulary = vocabulary
        self.limits = limits or Limits()
        self.cache = cache or Cache(self.limits.cache_bytes)
        self._identity = object()  # Used in cache keys, where `self` would keep the trie alive.
        trie = Trie(vocabulary, Memo(self.cache, self.limits.state_bytes))
        self._lexicon = Lexicon(trie, self.limits, self.cache)
        self._masks = MaskBuilder(trie, self.cache)
        self._exchange = ScanExchange(trie, self.cache, record)
        self._has_imported = False

    @classmethod
    def from_tokenizer(
        cls, tokenizer: str | os.PathLike[str], limits: Limits | None = None
    ) -> "GrammarCompiler":
        """From a folder with a tokenizer.json, or a model's id on the hub."""
        use_build_caches()
        folder = resolve_model(os.fspath(tokenizer), weights=False)
        return cls(Vocabulary.from_folder(folder), limits)

    def json_schema(self, schema: Any, *, any_key_order: bool = False) -> Matcher:
        """One JSON value that satisfies `schema`, which is a dict, a bool or JSON text.

        Keys come in the schema's order, or with `any_key_order` in any order, each at most once.
        """
        try:
            source = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError("schema", f"cannot be written as JSON: {error}") from None
        return self.compile(GrammarSpec(JsonSchema(source, any_key_order=bool(any_key_order))))

    def regex(self, pattern: str) -> Matcher:
        """Text that matches the whole pattern."""
        if not isinstance(pattern, str):
            raise GrammarError("regex", "must be a string")
        return self.compile(GrammarSpec(Regex(pattern)))

    def choice(self, strings: Iterable[str]) -> Matcher:
        """Exactly one of the strings."""
        options = tuple(strings) if isinstance(strings, Iterable) else (strings,)
        if isinstance(strings, str) or not all(isinstance(option, str) for option in options):
            raise GrammarError("choice", "must be a list of strings")
        return self.compile(GrammarSpec(Choice(options)))

    def grammar(self, source: str) -> Matcher:
        """Text that a context-free grammar derives. `source` is in Lark's notation or in GBNF."""
        if not isinstance(source, str):
            raise GrammarError("grammar", "must be a string")
        return self.compile(GrammarSpec(Ebnf(source)))

    def compile(self, spec: GrammarSpec) -> Matcher:
        if matcher := self.cached(spec):
            return matcher
        grammar = Grammar(spec.constraint, self._lexicon)
        self.cache.put((self._identity, spec.constraint), grammar, grammar.size)
        return self._matcher(grammar, spec)

    def cached(self, spec: GrammarSpec) -> Matcher | None:
        """A matcher if the grammar is already compiled, or else None."""
        grammar = self.cache.get((self._identity, spec.constraint))
        return None if grammar is None else self._matcher(grammar, spec)

    def grammar_key(self, spec: GrammarSpec) -> str:
        """The key under which pods share this grammar's scans."""
        facts = GRAMMAR_VERSION, self.vocabulary.digest, self.limits.mask_work, spec.constraint
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def export_scans(self) -> dict[str, dict[bytes, bytes]]:
        """The scans computed since the last call, by grammar key, for other pods to import."""
        return self._exchange.take()

    def import_scans(self, key: str, states: Mapping[bytes, bytes]) -> None:
        """Use scans that another pod exported. The caller must have verified their checksums."""
        self._has_imported = True
        self._exchange.import_scans(key, states)

    def stats(self) -> CompilerStats:
        return CompilerStats(self._exchange.computed, self._exchange.imported)

    def _matcher(self, grammar: Grammar, spec: GrammarSpec) -> Matcher:
        if spec.finish_within is not None and spec.finish_within <= grammar.min_length:
            raise GrammarError(
                "finish_within",
                f"no valid output is sure to fit in {spec.finish_within} tokens; "
                f"allow at least {grammar.min_length + 1}",
            )
        self.cache.get(grammar.memo)  # Marks it as recently used.
        scanner: Scanner = scan
        if self._exchange.record or self._has_imported:
            grammar.key = grammar.key or self.grammar_key(spec)
            scanner = partial(self._exchange.scan, grammar.key, grammar.memo)
        if grammar.thinking is not None:
            limits = spec.finish_within, spec.thinking_budget
            return ThinkingMatcher(grammar, self._masks, scanner, *limits)
        return Matcher(grammar, self._masks, scanner, spec.finish_within)
