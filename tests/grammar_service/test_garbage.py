import subprocess
import sys

from tests.support.mesh import environment

SCRIPT = """
import asyncio, gc, weakref
from replique.grammar_service.garbage import keep_collecting
from replique.grammar_service.scheduler import JobScheduler

class Cycle:
    def __init__(self):
        self.itself = self

async def main():
    collecting = asyncio.create_task(keep_collecting(JobScheduler(), cache_bytes=2**20))
    await asyncio.sleep(0)
    cycle = Cycle()
    gc.collect(1)
    watch, cycle = weakref.ref(cycle), None
    many = [[] for _ in range(1_000_000)]
    assert watch() is not None, "collected in the middle of work"
    async with asyncio.timeout(60):
        while watch() is not None:
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


def test_old_garbage_is_collected_after_heavy_work_and_not_during_it():
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment(), check=True)
