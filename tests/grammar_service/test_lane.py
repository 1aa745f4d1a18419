import threading

import pytest

from replique.grammar_service.lane import MAX_STARTED_JOBS, Job, SlowLane


@pytest.fixture
def lane():
    lane = SlowLane()
    yield lane
    lane.close()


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


def test_short_job_passes_endless_ones(lane):
    started, done = threading.Semaphore(0), threading.Event()
    for _ in range(8):
        lane.submit(endless(started))
    assert all(started.acquire(timeout=60) for _ in range(8))
    lane.submit(Job(lambda _: done.set()))
    assert done.wait(60)


def test_urgent_job_passes_more_endless_ones_than_can_start(lane):
    started, done = threading.Semaphore(0), threading.Event()
    for _ in range(MAX_STARTED_JOBS + 8):
        lane.submit(endless(started))
    lane.submit(Job(lambda _: done.set(), urgent=True))
    assert done.wait(60)


def test_long_jobs_finish_in_order_of_arrival(lane):
    started, done = threading.Semaphore(0), threading.Event()
    first, second = endless(started), Job(lambda _: done.set())
    first.seconds, second.seconds = 2.0, 1.0
    lane.submit(first)
    assert started.acquire(timeout=60)
    lane.submit(second)
    assert not done.wait(0.2)
    first.cancelled = True
    assert done.wait(60)


def test_job_that_is_preparing_holds_up_no_other(lane):
    passed, done = threading.Event(), threading.Event()
    lane.submit(Job(lambda _: done.set(), prepare=lambda: passed.wait(60)))
    lane.submit(Job(lambda _: passed.set()))
    assert done.wait(30)


def test_job_waits_for_the_one_with_its_key_until_that_is_cancelled(lane):
    started, ended, done, other = threading.Semaphore(0), *(threading.Event() for _ in range(3))
    first = endless(started, ended)
    lane.submit(first, key="grammar")
    lane.submit(Job(lambda _: done.set()), key="grammar")
    assert started.acquire(timeout=60)
    lane.submit(Job(lambda _: other.set()))
    assert other.wait(60)
    assert not done.is_set()
    first.cancelled = True
    assert done.wait(60)
    assert ended.is_set()


def test_lane_makes_progress_under_endless_quick_work(lane):
    done = threading.Event()

    def work(checkpoint):
        for _ in range(50_000):
            checkpoint()
        done.set()

    with lane.giving_way():
        lane.submit(Job(work))
        assert done.wait(60)
