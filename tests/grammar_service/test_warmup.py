import subprocess
import sys
from collections import Counter

import pytest

from replique.core.vocabulary import Vocabulary
from replique.grammar_service import warmup
from replique.grammar_service.compiler import GrammarCompiler, Limits
from replique.grammar_service.compiler.automata.walker import Walker
from replique.grammar_service.warmup import prime
from tests.support.masks import VOCABULARY
from tests.support.mesh import environment

SCRIPT = """
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.warmup import warm_up
from tests.support.masks import SPECS, reference

def built():
    return {name: len(each.signatures) for name, each in vars(walks).items()
            if hasattr(each, "signatures")}

warm_up()
before = built()
for spec in SPECS:
    reference(spec, 0, 60)
assert sum(before.values()) and built() == before, (before, built())
"""


def test_no_kernel_is_left_to_compile_while_serving():
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment(), check=True)


def test_priming_hides_no_refusal_of_its_own_instance(monkeypatch):
    monkeypatch.setattr(warmup, "GrammarError", ())
    compiler = GrammarCompiler(VOCABULARY, record=True)
    prime(compiler)
    assert compiler.stats().masks_computed
    assert not compiler.export_scans()


def test_priming_spares_a_new_schema_the_walks_of_its_whitespace(monkeypatch):
    primed, plain = GrammarCompiler(VOCABULARY), GrammarCompiler(VOCABULARY)
    prime(primed)
    walked, walk = Counter(), Walker.walk

    def counted(self, *arguments):
        walked[self._trie] += 1
        return walk(self, *arguments)

    monkeypatch.setattr(Walker, "walk", counted)
    matchers = [compiler.json_schema({"type": "object"}) for compiler in (primed, plain)]
    for byte in b'{  "k" :\n\n"v"   }':
        assert matchers[0].mask().tolist() == matchers[1].mask().tolist()
        for matcher in matchers:
            matcher.advance(VOCABULARY.tokens.index(bytes([byte])))
    assert walked[primed._masks.trie] < walked[plain._masks.trie] / 2


@pytest.mark.parametrize(
    ("vocabulary", "limits"),
    [(Vocabulary((b"a", b""), (1,)), Limits()), (VOCABULARY, Limits(source_bytes=9))],
)
def test_a_compiler_that_cannot_be_primed_still_serves(vocabulary, limits):
    compiler = GrammarCompiler(vocabulary, limits)
    prime(compiler)
    assert compiler.regex("a").allows(vocabulary.tokens.index(b"a"))
