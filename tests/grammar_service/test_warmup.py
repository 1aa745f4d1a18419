import subprocess
import sys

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
