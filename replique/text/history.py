"""Pairs a conversation's tool results with their calls.

Many templates print no ids, so a model can only tell by the order which result is whose.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from replique.text.probes import call_id
from replique.text.template import Message


@dataclass(slots=True)
class _Call:
    given: dict[str, Any]
    results: list[Message] = field(default_factory=list)


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Each message's calls, followed by their results in the same order.

    Calls are numbered afresh, so that ids made up by a client never reach the model.
    """
    numbers = count(1)
    ordered: list[Message] = []
    for message, calls in _pair(messages):
        if not calls:
            is_stray = message["role"] == "tool"
            ordered.append({**message, "tool_call_id": call_id(0)} if is_stray else message)
            continue
        # A call with no result goes last, or it would seem to get the next one's.
        calls.sort(key=lambda call: not call.results)
        numbered = [(call_id(next(numbers)), call) for call in calls]
        ordered.append({**message, "tool_calls": [{**c.given, "id": new} for new, c in numbered]})
        for new_id, call in numbered:
            ordered += [{**result, "tool_call_id": new_id} for result in call.results]
    return ordered


def _pair(messages: Sequence[Message]) -> list[tuple[Message, list[_Call]]]:
    """Every message but the results that have a call, each with the calls that it makes."""
    paired: list[tuple[Message, list[_Call]]] = []
    by_id: dict[str, deque[_Call]] = {}
    latest: deque[_Call] = deque()
    unmatched: list[tuple[int, deque[_Call]]] = []
    for message in messages:
        if message["role"] == "tool" and (candidates := by_id.get(message["tool_call_id"])):
            # Calls that share an id take its results in turn, and the last takes all the rest.
            (candidates.popleft() if len(candidates) > 1 else candidates[0]).results.append(message)
            continue
        if message["role"] == "tool":
            unmatched.append((len(paired), latest))
        calls = list(map(_Call, message.get("tool_calls", ())))
        paired.append((message, calls))
        if calls:
            latest, ids = deque(calls), defaultdict[str, deque[_Call]](deque)
            for call in calls:
                if call.given["id"]:
                    ids[call.given["id"]].append(call)
            by_id |= ids  # Some clients count ids from 0 in every turn.

    # A result whose id names no call answers the first of the latest calls that is still open.
    taken = set()
    for index, open_calls in unmatched:
        while open_calls and open_calls[0].results:
            open_calls.popleft()
        if open_calls:
            open_calls[0].results.append(paired[index][0])
            taken.add(index)
    return [entry for index, entry in enumerate(paired) if index not in taken]
