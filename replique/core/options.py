"""How a field of `SamplingParams` is declared. docs/extending.md shows how to add one."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

INT32_MAX = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Range:
    """The values that a field may have. A mapping's values are checked one by one."""

    low: float = float("-inf")
    high: float = float("inf")
    _: KW_ONLY
    max_entries: int | None = None
    """For a list of token ids, or a mapping from them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Option(Range):
    """A field that callers set by name, on every route and in `Engine`."""

    aliases: tuple[str, ...] = ()
    """Other names, in order of precedence. The field's own comes first, unless it is listed."""
    model_default: bool = False
    """Whether generation_config.json may change the default."""
    off: float | None = None
    """A value outside the range by which other servers turn it off, as with top_k=-1."""


class Declaration(NamedTuple):
    type: Any
    rule: Range


def declarations(params: type) -> dict[str, Declaration]:
    """Each field's type, and the `Range` or `Option` in its annotation."""
    hints = get_type_hints(params, include_extras=True)
    if bare := [name for name, hint in hints.items() if get_origin(hint) is not Annotated]:
        raise TypeError(f"{params.__name__}.{bare[0]} must be annotated with an Option or a Range")
    return {name: Declaration(*get_args(hint)) for name, hint in hints.items()}
