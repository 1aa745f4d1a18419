"""Start-up work that the first sessions would otherwise have to wait for."""

import contextlib

from replique.core.constraints import GrammarSpec, JsonSchema
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.compiler import GrammarCompiler
from replique.grammar_service.compiler.frames.lexicon import MAX_WHITESPACE

_SCHEMA = """{
    "properties": {
        "a": {"type": "string", "maxLength": 3},
        "b": {"type": "string", "pattern": "^[0-9]{2}$"},
        "c": {"type": "array", "items": {"type": "number"}},
        "d": {"type": "integer"}
    }
}"""
_INSTANCE = '{"a":"é","b":"12","c":[3],"e":"f"}'
_INSTANCE_WITH_WHITESPACE = (
    '{_"a"_:_"x"_,_"c":[_-1234567890.123456789_,_0_],"d":1234567890123,"e":_[_{_"f":_true}_,_"g"]}'
).replace("_", " " * MAX_WHITESPACE)


def warm_up() -> None:
    """Build numba's kernels, by taking one value through a grammar with every kind of mask."""
    tokens = (*(bytes([byte]) for byte in range(256)), b'":"', b"ab", b"")
    compiler = GrammarCompiler(Vocabulary(tokens, eos_token_ids=(len(tokens) - 1,)))
    for finish_within in (None, len(_INSTANCE) + 16):
        matcher = compiler.compile(GrammarSpec(JsonSchema(_SCHEMA), finish_within))
        for byte in _INSTANCE.encode():
            matcher.mask()
            matcher.forced_tokens(4)
            matcher.advance(byte)
    compiler.grammar('start: ("a" | "ab")* "b"\n%ignore / +/').mask()


def prime(compiler: GrammarCompiler) -> None:
    """Cache the masks that all schemas share: whitespace, punctuation, strings and numbers."""
    ids = {text: token for token, text in enumerate(compiler.vocabulary.tokens) if len(text) == 1}
    with contextlib.suppress(GrammarError):  # Tiny limits, or a vocabulary without JSON.
        for as_served in (False, True):
            schema = JsonSchema(_SCHEMA, plain_integers=as_served)
            matcher = compiler.compile(GrammarSpec(schema))
            for character in _INSTANCE_WITH_WHITESPACE:
                matcher.mask()
                matcher.advance(ids.get(character.encode(), -1))
    compiler.export_scans()  # Every pod computes these, so do not publish them.
