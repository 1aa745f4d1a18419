"""Names everything, besides the vocabulary and the spec, that a mask depends on."""

import unicodedata

import regex

_REVISION = 2  # Raise it whenever any mask, or the numbering of a grammar's rules, may change.

# `\w` and case folding follow Python's Unicode tables; `\p{...}` follows those of `regex`.
GRAMMAR_VERSION = f"{_REVISION}+unicode-{unicodedata.unidata_version}+regex-{regex.__version__}"
