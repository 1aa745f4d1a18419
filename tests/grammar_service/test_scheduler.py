import threading

import pytest

from replique.grammar_service.scheduler import MAX_STARTED_JOBS, Job, JobKind, JobScheduler
from tests.support.mesh import wait_until


@pytest.fixture
def scheduler():
    scheduler = JobScheduler()
    yield scheduler
    scheduler.close()


def endless(started, ended=None):
    def work(checkpoint):
        started.release()
        try:
            while True:
                checkpoint()
        finally:
            if ended is not None:
                ended.set()

    return Job(work)


def test_short_job_passes_endless_ones(scheduler):
    started, done = threading.Semaphore(0), threading.Event()
    for _ in range(8):
        scheduler.submit(endless(started))
    assert all(started.acquire(timeout=60) for _ in range(8))
    scheduler.submit(Job(lambda _: done.set()))
    assert done.wait(60)


def test_urgent_job_passes_more_endless_ones_than_can_start(scheduler):
    started, done = threading.Semaphore(0), threading.Event()
    for _ in range(MAX_STARTED_JOBS + 8):
        scheduler.submit(endless(started))
    scheduler.submit(Job(lambda _: done.set(), kind=JobKind.MASK))
    assert done.wait(60)


def test_long_jobs_finish_in_order_of_arrival(scheduler):
    started, queued, done = threading.Semaphore(0), threading.Event(), threading.Event()
    first, second = endless(started), Job(lambda _: done.set(), prepare=queued.set)
    first.seconds, second.seconds = 0.2, 0.15
    scheduler.submit(first)
    assert started.acquire(timeout=60)
    scheduler.submit(second)
    assert queued.wait(60)
    had = first.seconds
    wait_until(lambda: first.seconds > had + 0.05, interval=0.01)  # It is given slice after slice.
    assert not done.is_set()
    first.cancel()
    assert done.wait(60)


def test_job_that_is_preparing_holds_up_no_other(scheduler):
    passed, done = threading.Event(), threading.Event()
    scheduler.submit(Job(lambda _: done.set(), prepare=lambda: passed.wait(60)))
    scheduler.submit(Job(lambda _: passed.set()))
    assert done.wait(30)


def test_job_waits_for_the_one_with_its_key_until_that_is_cancelled(scheduler):
    started, ended, done, other = threading.Semaphore(0), *(threading.Event() for _ in range(3))
    first = endless(started, ended)
    scheduler.submit(first, key="grammar")
    scheduler.submit(Job(lambda _: done.set()), key="grammar")
    assert started.acquire(timeout=60)
    scheduler.submit(Job(lambda _: other.set()))
    assert other.wait(60)
    assert not done.is_set()
    first.cancel()
    assert done.wait(60)
    assert ended.is_set()


def test_jobs_make_progress_under_endless_quick_work(scheduler):
    done = threading.Event()

    def work(checkpoint):
        for _ in range(50_000):
            checkpoint()
        done.set()

    with scheduler.paused():
        scheduler.submit(Job(work))
        assert done.wait(60)


def test_job_that_reaches_no_checkpoint_holds_up_no_other(scheduler):
    started, passed, ended = (threading.Event() for _ in range(3))

    def stall(_):
        started.set()
        while not (passed.is_set() or ended.is_set()):
            pass

    scheduler.submit(Job(stall))
    assert started.wait(60)
    scheduler.submit(Job(lambda _: passed.set()))
    try:
        assert passed.wait(30)
    finally:
        ended.set()


def test_long_job_passes_one_that_has_run_for_longer_than_any_compilation(scheduler):
    started, done = threading.Semaphore(0), threading.Event()
    replay = endless(started)
    replay.seconds = 3.0
    scheduler.submit(replay)
    assert started.acquire(timeout=60)
    scheduler.submit(Job(lambda _: done.set(), seconds=0.5))
    assert done.wait(30)
