"""A compilation does little that its meter does not count."""

import contextlib
import sys

import pytest

from benchmarks.costly_constraints import FAMILIES
from replique import GrammarCompiler, GrammarError
from replique.core.constraints import GrammarSpec
from replique.grammar_service.compiler import Limits
from tests.support.grammars import VOCABULARY

WORK = 3000
MAX_CALLS_PER_STEP = 20
QUICK = [
    "regex: nested counts between counts",
    "regex: letters in any case",
    "schema: a prefix narrowed often",
    "schema: avoided steps",
    "schema: clauses under many cases",
    "tool: numbers narrowed often",
]


class TooManyCalls(BaseException):
    pass


@pytest.fixture(scope="module")
def compiler():
    compiler = GrammarCompiler(VOCABULARY, Limits(compile_work=WORK, mask_work=WORK))
    compiler.regex(r"(?i)\w\b").mask()  # Loads the Unicode tables and the compiled loops.
    return compiler


@pytest.mark.parametrize("families", [QUICK, pytest.param(FAMILIES, marks=pytest.mark.slow)])
def test_function_calls_are_bounded_by_the_limit_on_work(compiler, families):
    """Calls stand in for time, which would depend on the machine."""
    too_costly = []
    for family in families:
        spec, calls = GrammarSpec(FAMILIES[family](800)), 0

        def count(*_):
            nonlocal calls
            if (calls := calls + 1) > MAX_CALLS_PER_STEP * WORK:
                raise TooManyCalls

        outer = sys.gettrace()
        sys.settrace(count)
        try:
            with contextlib.suppress(GrammarError):
                compiler.compile(spec).mask()
        except TooManyCalls:
            too_costly.append(family)
        finally:
            sys.settrace(outer)
    assert not too_costly
