"""Compiles constraints for one vocabulary."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from replique.core.constraints import Choice, GrammarSpec, JsonSchema, Regex
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.compiler.cache import Cache, Memo
from replique.grammar_service.compiler.discoveries import Discoveries
from replique.grammar_service.compiler.frames.lexicon import Lexicon
from replique.grammar_service.compiler.frames.machine import scan
from replique.grammar_service.compiler.frames.stacks import Scanner
from replique.grammar_service.compiler.grammar import Grammar
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.matcher import Matcher
from replique.grammar_service.compiler.tokens.sets import Masks
from replique.grammar_service.compiler.tokens.trie import Trie
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.runtime.build_caches import use_build_caches
from replique.runtime.hub import resolve_model


class CompilerStats(NamedTuple):
    """Parts of masks, by where they came from. Counted only while recording or adopting."""

    masks_computed: int
    masks_adopted: int


class GrammarCompiler:
    """Safe from several threads. Whatever it remembers stays within the cache's budget."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        limits: Limits | None = None,
        cache: Cache | None = None,
        record: bool = False,
    ) -> None:
        """Compilers may share a `cache`. With `record`, call `take_discoveries` now and then."""
        self.vocabulary = vocabulary
        self.limits = limits or Limits()
        self.cache = cache or Cache(self.limits.cache_bytes)
        self._identity = object()  # In keys, where `self` would keep the trie alive.
        trie = Trie(vocabulary, Memo(self.cache, self.limits.state_bytes))
        self._lexicon = Lexicon(trie, self.limits, self.cache)
        self._masks = Masks(trie, self.cache)
        self._discoveries = Discoveries(trie, self.cache, record)
        self._has_adopted = False

    @classmethod
    def from_tokenizer(
        cls, tokenizer: str | os.PathLike[str], limits: Limits | None = None
    ) -> "GrammarCompiler":
        """From a folder with a tokenizer.json, or a model's id on the hub."""
        use_build_caches()
        folder = resolve_model(os.fspath(tokenizer), weights=False)
        return cls(Vocabulary.from_folder(folder), limits)

    def json_schema(self, schema: Any) -> Matcher:
        """One JSON value that satisfies `schema`, which is a dict, a bool or JSON text."""
        try:
            source = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError("schema", f"cannot be written as JSON: {error}") from None
        return self.compile(GrammarSpec(JsonSchema(source)))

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

    def compile(self, spec: GrammarSpec) -> Matcher:
        if matcher := self.cached(spec):
            return matcher
        grammar = Grammar(spec.constraint, self._lexicon)
        self.cache.put((self._identity, spec.constraint), grammar, grammar.size)
        return self._matcher(grammar, spec)

    def cached(self, spec: GrammarSpec) -> Matcher | None:
        """As `compile`, or None if that would take any work."""
        grammar = self.cache.get((self._identity, spec.constraint))
        return None if grammar is None else self._matcher(grammar, spec)

    def grammar_key(self, spec: GrammarSpec) -> str:
        """Names what is discovered in a grammar, between processes."""
        facts = GRAMMAR_VERSION, self.vocabulary.digest, self.limits.mask_work, spec.constraint
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def take_discoveries(self) -> dict[str, dict[bytes, bytes]]:
        """What has been found since the last call, by grammar key, for other compilers to adopt."""
        return self._discoveries.take()

    def adopt(self, key: str, states: Mapping[bytes, bytes]) -> None:
        """Use another compiler's discoveries. The caller vouches that they are unaltered."""
        self._has_adopted = True
        self._discoveries.adopt(key, states)

    def stats(self) -> CompilerStats:
        return CompilerStats(self._discoveries.computed, self._discoveries.adopted)

    def _matcher(self, grammar: Grammar, spec: GrammarSpec) -> Matcher:
        if spec.finish_within is not None and spec.finish_within <= grammar.shortest:
            raise GrammarError(
                "finish_within",
                f"no valid output is sure to fit in {spec.finish_within} tokens; "
                f"allow at least {grammar.shortest + 1}",
            )
        self.cache.get(grammar.memo)  # Keeps it from being the next to go.
        scanner: Scanner = scan
        if self._discoveries.record or self._has_adopted:
            grammar.key = grammar.key or self.grammar_key(spec)
            scanner = partial(self._discoveries.scan, grammar.key, grammar.memo)
        return Matcher(grammar, self._masks, scanner, spec.finish_within)
