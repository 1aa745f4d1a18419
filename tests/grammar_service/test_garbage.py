import gc
import subprocess
import sys
import weakref

from replique.grammar_service.compiler import Cache, GrammarCompiler
from tests.support.grammars import VOCABULARY, accepts
from tests.support.mesh import environment

SCRIPT = """
import asyncio, gc, weakref
from replique.grammar_service.garbage import keep_collecting
from replique.grammar_service.stats import Stats

class Cycle:
    def __init__(self):
        self.itself = self

async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)

async def main():
    collecting = asyncio.create_task(keep_collecting(Stats(), allowance=100 << 20))
    await asyncio.sleep(0)
    visited = []
    gc.callbacks.append(lambda phase, _: visited.append(len(gc.get_objects())))
    cycle = Cycle()
    many = [[] for _ in range(300_000)]
    assert 10_000 < max(visited) < 50_000, "a collection visits only recent objects"

    short_lived = weakref.ref(Cycle())
    await until(lambda: short_lived() is None)
    frozen, cycle = weakref.ref(cycle), None
    gc.collect()
    assert frozen() is not None
    ballast = b"x" * (100 << 20)
    await until(lambda: frozen() is None)

asyncio.run(main())
"""


def test_collections_are_small_until_memory_is_past_its_allowance():
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment(), check=True)


def test_a_matcher_outlives_its_compiler_and_takes_the_trie_with_it():
    compiler = GrammarCompiler(VOCABULARY, cache=Cache(1))
    matcher = compiler.json_schema({"items": {"$ref": "#"}, "maxItems": 2})
    nodes = weakref.ref(compiler._masks.trie.tokens)
    gc.disable()
    try:
        del compiler
        assert accepts(matcher, "[[], [1]]")
        del matcher
        assert nodes() is None
    finally:
        gc.enable()
