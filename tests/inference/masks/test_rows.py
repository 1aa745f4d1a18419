import random

import numpy as np
import pytest

from replique.errors import GrammarError
from replique.grammar_service.protocol.calls import Answer
from replique.grammar_service.protocol.packing import Mask
from replique.inference.masks.rows import RowTable


def answer(session, values):
    masks = [Mask.of(np.array([value], np.int32)) for value in values]
    flags = (False,) * len(values)
    return Answer(session, tuple(values[1:]), masks, flags, flags)


@pytest.mark.parametrize("size", [1, 2, 8, 64])
def test_rows_keep_their_masks_and_no_running_session_waits(size):
    rng, rows, table = random.Random(size), RowTable(size), [None] * size
    asked, held = {}, {}
    for session in range(1000):
        idle = [each for each in held if each not in asked]
        asking = rng.sample(idle, len(idle) // 2) + [session] * (len(asked) + len(held) < 2 * size)
        for each in asking:
            asked[each] = [rng.randrange(200) for _ in range(rng.choice([1, 1, 3, 9, 40]))]
            rows.answer(answer(each, asked[each]))
        for each in [each for each in {*held, *asked} if rng.random() < 0.05]:
            rows.forget(each)
            held.pop(each, None), asked.pop(each, None)

        had_update, update = rows.has_update(), rows.take()
        assert had_update == bool(update.ready)
        for row, words in update.writes.items():
            table[row] = words[0]
        for masks in update.ready:
            values = asked.pop(masks.session)[: len(masks.rows)]
            assert masks.draft == tuple(values[1:])
            assert len(masks.complete) == len(masks.steered) == len(values) >= 1
            held[masks.session] = (masks.rows, values)
        assert not held.keys() & asked.keys()
        assert len(held) >= min(size // 2, len(held) + len(asked))
        for row_numbers, values in held.values():
            assert [table[row] for row in row_numbers] == values


def test_equal_masks_share_a_row_that_is_written_once():
    rows = RowTable(8)
    rows.answer(answer(0, [7]))
    rows.answer(answer(1, [7, 7, 7]))
    first = rows.take()
    assert len(first.writes) == 1
    rows.forget(0), rows.forget(1)
    rows.answer(answer(2, [7]))
    again = rows.take()
    assert not again.writes
    assert again.ready[0].rows == first.ready[0].rows


def test_long_draft_of_few_distinct_masks_is_not_cut():
    rows = RowTable(8)
    rows.answer(answer(0, [1, 2, 3] * 170))
    assert len(rows.take().ready[0].rows) == 510


def test_nothing_is_heard_of_a_closed_session():
    rows = RowTable(8)
    rows.answer(answer(0, [1]))
    rows.fail(1, GrammarError("schema", "is odd"))
    rows.forget(0), rows.forget(1)
    update = rows.take()
    assert (update.ready, update.failed) == ([], [])
