"""Comparing JSON with a pattern that allows new fields."""

from types import UnionType


def assert_matches(value, pattern, path="value"):
    """A dict names some of the keys, a type stands for any such value, and `[x, ...]` for a list
    of one or more x. Anything else must be equal.
    """
    if isinstance(pattern, type | UnionType):
        assert isinstance(value, pattern), f"{path} is {value!r}, not {pattern}"
    elif isinstance(pattern, dict):
        assert isinstance(value, dict), f"{path} is {value!r}, not an object"
        for key, inner in pattern.items():
            assert key in value, f"{path} lacks {key}"
            assert_matches(value[key], inner, f"{path}.{key}")
    elif isinstance(pattern, list):
        assert isinstance(value, list | tuple), f"{path} is {value!r}, not a list"
        if pattern[-1:] == [...]:
            pattern = pattern[:1] * max(len(value), 1)
        assert len(value) == len(pattern), f"{path} has {len(value)} items, not {len(pattern)}"
        for index, pair in enumerate(zip(value, pattern, strict=True)):
            assert_matches(*pair, f"{path}[{index}]")
    else:
        assert value == pattern, f"{path} is {value!r}, not {pattern!r}"
