import io
from types import SimpleNamespace

import pytest

from replique.runtime import progress
from replique.runtime.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def count_to_100(clock, seconds_each, **options):
    with Progress(100, "requests", **options) as bar:
        for _ in range(100 - options.get("done", 0)):
            clock.now += seconds_each
            bar.advance(7)


def test_quick_or_hidden_work_prints_nothing(clock, capsys):
    count_to_100(clock, 0.001)
    count_to_100(clock, 1, shown=False)
    assert capsys.readouterr() == ("", "")


def test_log_gets_a_few_whole_lines_that_count_earlier_work(clock, capsys):
    count_to_100(clock, 1, done=20)
    log = capsys.readouterr().err
    assert "\r" not in log
    counts = [line.split("| ")[-1].partition("/")[0] for line in log.splitlines()]
    assert counts == ["21", "51", "81", "100"]
    assert log.endswith("1.00 requests/s, 7 tokens/s]\n")


def test_terminal_bar_is_redrawn_in_place_and_makes_way_for_a_line(clock, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with Progress(3, "requests") as bar:
        for done in range(3):
            clock.now += 1
            bar.advance(1)
            if done == 1:
                bar.print("a \ud83d note", terminal)
    first, second, _ = (line.split("\r") for line in terminal.getvalue().split("\n"))
    assert first[-2:] == [" " * len(first[-3]), "a \\ud83d note"]
    assert "2/3" in first[-3]
    assert "3/3" in second[-1]
