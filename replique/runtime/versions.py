"""The tested versions of the libraries whose private interfaces we use."""

from importlib import import_module

from replique.errors import StartupError

TESTED = {
    "numba": ((0, 62), (0, 68)),
    "torch": ((2, 11), (2, 13)),
    "triton": ((3, 6), (3, 7)),
}
"""The first and the last, as (major, minor)."""


def require_tested(library: str) -> None:
    """Call it before importing the code that depends on the library's insides."""
    found = import_module(library).__version__
    first, last = TESTED[library]
    if not first <= tuple(map(int, found.split(".")[:2])) <= last:
        raise StartupError(
            f"Replique is tested with {library} {first[0]}.{first[1]} to {last[0]}.{last[1]}, and "
            f"{found} is installed; run `pip install '{requirement(library)}'`."
        )


def requirement(library: str) -> str:
    first, last = TESTED[library]
    return f"{library}>={first[0]}.{first[1]},<{last[0]}.{last[1] + 1}"
