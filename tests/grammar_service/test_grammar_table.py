import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.grammar_service.grammar_table import SharedGrammar
from replique.proto.grammar_conversions import spec_to_message


@pytest.mark.parametrize("length", [1, 200, 40_000])
@pytest.mark.parametrize("is_serialised", [False, True])
def test_specs_that_differ_only_in_limits_wait_for_one_compilation(length, is_serialised):
    def key(last, limit):
        spec = GrammarSpec(Regex("a" * length + last), limit)
        source = spec_to_message(spec).SerializeToString() if is_serialised else spec
        return SharedGrammar(source, 0).constraint_hash()

    assert key("a", None) == key("a", 5) == key("a", 100_000) != key("b", 5)
