import contextlib
import gc
import random
import subprocess
import sys
import weakref

from replique.core.constraints import GrammarSpec, Regex
from replique.errors import GrammarError
from replique.grammar_service.compiler import Cache, GrammarCompiler, Limits
from replique.grammar_service.compiler.work import checkpoint_hook
from replique.grammar_service.warmup import warm_up
from tests.support.grammars import VOCABULARY, accepts, random_pattern, random_schema, spec_of, walk
from tests.support.mesh import environment

SCRIPT = """
import asyncio, gc, weakref
from replique.grammar_service.garbage import collect_in_short_pauses, keep_collecting
from replique.grammar_service.stats import Stats

class Cycle:
    def __init__(self):
        self.itself = self

async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)

async def main():
    collect_in_short_pauses(Stats())
    collecting = asyncio.create_task(keep_collecting(allowance=100 << 20))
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


def test_evicted_refused_and_interrupted_grammars_are_freed_without_a_collection():
    compiler = GrammarCompiler(VOCABULARY, Limits(compile_work=1000), Cache(100_000))

    def serve(seed):
        def interrupt():
            if seed % 5 == 0 and rng.random() < 0.2:
                raise TimeoutError

        rng = random.Random(seed)
        options = {name: rng.random() < 0.5 for name in ("relax", "any_key_order")}
        schema = spec_of(random_schema(rng), rng.choice([None, 60]), **options)
        spec = rng.choice([schema, schema, GrammarSpec(Regex(random_pattern(rng)))])
        with contextlib.suppress(GrammarError, TimeoutError), checkpoint_hook(interrupt):
            list(walk(compiler.compile(spec), rng, 8))

    warm_up()  # numba makes cycles as it loads.
    gc.collect()
    gc.disable()
    try:
        for seed in range(150):
            serve(seed)
        assert gc.collect() == 0
    finally:
        gc.enable()
