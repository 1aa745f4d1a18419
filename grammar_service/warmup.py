"""Builds the compiler's numba kernels ahead of the first session."""

from replique.constraints import GrammarSpec, JsonSchema
from replique.grammar_service.compiler import GrammarCompiler
from replique.vocabulary import Vocabulary

_SCHEMA = """{
    "properties": {
        "a": {"type": "string", "maxLength": 3},
        "b": {"type": "string", "pattern": "^[0-9]{2}$"},
        "c": {"type": "array", "items": {"type": "number"}}
    }
}"""
_INSTANCE = '{"a":"é","b":"12","c":[3],"d":"e"}'


def warm_up() -> None:
    """Take one value through a grammar with every kind of mask."""
    tokens = (*(bytes([byte]) for byte in range(256)), b'":"', b"ab", b"")
    compiler = GrammarCompiler(Vocabulary(tokens, eos_token_ids=(len(tokens) - 1,)))
    for finish_within in (None, len(_INSTANCE) + 16):
        matcher = compiler.compile(GrammarSpec(JsonSchema(_SCHEMA), finish_within))
        for byte in _INSTANCE.encode():
            matcher.mask()
            matcher.forced_tokens(4)
            matcher.advance(byte)
