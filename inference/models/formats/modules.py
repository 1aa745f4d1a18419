"""The sets of layers that a quantisation config names, as in `ignore` and `targets`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from replique.inference.models.files import TensorNames


@dataclass(frozen=True)
class Modules:
    names: tuple[str, ...] = ()
    """Each stands for all below it too, and may be any part of a path."""
    patterns: tuple[str, ...] = ()
    """Regexes."""

    @classmethod
    def parse(cls, modules: Iterable[str], names: TensorNames) -> "Modules":
        """As layers spell them. A regex starts with `re:` or has a `*`."""
        plain, patterns = set(), set()
        for module in map(names.canonical, modules):
            if not module.startswith("re:") and "*" not in module:
                plain.add(module.strip("."))
                continue
            for stored, replacement in names.renamed:
                module = module.replace(re.escape(stored), re.escape(replacement))
            # A glob may start with a star, which a regex cannot.
            pattern = (
                module.removeprefix("re:")
                if module.startswith("re:")
                else f".*{module.lstrip('*')}"
            )
            patterns.add(re.compile(pattern).pattern)  # A bad one fails while the config is read.
        return cls(tuple(sorted(plain)), tuple(sorted(patterns)))

    def __contains__(self, layer: str) -> bool:
        # By lookup: a model with experts has 100,000 layers, and its config lists hundreds.
        parts = layer.split(".")
        runs = (".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2))
        return not self._set.isdisjoint(runs) or any(each.match(layer) for each in self._regexes)

    @cached_property
    def _set(self) -> frozenset[str]:
        return frozenset(self.names)

    @cached_property
    def _regexes(self) -> list[re.Pattern[str]]:
        return [re.compile(each) for each in self.patterns]
