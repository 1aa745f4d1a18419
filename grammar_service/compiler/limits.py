"""Every limit on what a grammar may cost."""

from dataclasses import dataclass, field, fields


def _limit(default: int, description: str) -> int:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, slots=True)
class Limits:
    """A limit may refuse a grammar or cost time, but never changes a mask.

    Work is counted in steps of a few microseconds, whether or not their results were cached, so the
    same input is refused on a cold pod and on a warm one.
    """

    source_bytes: int = _limit(
        2 << 20, "size of one request's schemas, grammars, patterns and choices"
    )
    depth: int = _limit(100, "nesting of subschemas, of references, or of groups")
    alternatives: int = _limit(1024, "cases into which one subschema may split")
    compile_work: int = _limit(120_000, "steps of work to compile one request's grammar")
    mask_work: int = _limit(120_000, "steps of work to run the patterns of one mask")
    state_bytes: int = _limit(
        16 << 20, "memory in which one grammar or pattern remembers its states"
    )
    cache_bytes: int = _limit(256 << 20, "memory for all cached grammars and masks together")

    def __post_init__(self) -> None:
        for limit in fields(self):
            if getattr(self, limit.name) < 1:
                raise ValueError(f"the grammar limit {limit.name} must be at least 1")
