import subprocess
import sys

from tests.support.mesh import environment

SCRIPT = """
import sys, threading
from replique.grammar_service.in_process import InProcessPod
from replique.inference.masks.local import LocalMasks
from replique.core.vocabulary import Vocabulary

source = LocalMasks(Vocabulary((b"a", b""), (1,)), 8, print, pod=InProcessPod)
source.flush()
source.poll(0)
print({"numba", "grpc", "redis"} & set(sys.modules), threading.active_count())
"""


def test_nothing_is_loaded_or_started_before_the_first_constraint():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment(), text=True)
    assert output == "set() 1\n"
