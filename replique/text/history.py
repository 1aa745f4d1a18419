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


class _Calls:
    """Some calls of one message, which results take in turn."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self.calls = calls
        self._by_name = defaultdict[str | None, deque[_Call]](deque, {None: deque(calls)})
        for call in calls:
            self._by_name[call.given["function"]["name"]].append(call)

    def first_open(self, name: str | None = None) -> _Call | None:
        """The first that has no result yet, of those to the function `name` or of all."""
        calls = self._by_name.get(name)
        while calls and calls[0].results:
            calls.popleft()
        return calls[0] if calls else None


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
    by_id: dict[str, _Calls] = {}
    latest = _Calls([])
    unmatched: list[tuple[int, _Calls]] = []
    for message in messages:
        if message["role"] == "tool" and (same_id := by_id.get(message["tool_call_id"])):
            # Calls that share an id take its results in turn, and the last takes all the rest.
            call = same_id.first_open(message.get("name")) or same_id.first_open()
            (call or same_id.calls[-1]).results.append(message)
            continue
        if message["role"] == "tool":
            unmatched.append((len(paired), latest))
        calls = list(map(_Call, message.get("tool_calls", ())))
        paired.append((message, calls))
        if calls:
            latest, ids = _Calls(calls), defaultdict[str, list[_Call]](list)
            for call in calls:
                if call.given["id"]:
                    ids[call.given["id"]].append(call)
            # Some clients count ids from 0 in every turn.
            by_id |= {given: _Calls(each) for given, each in ids.items()}

    # A result whose id names no call answers one of the latest calls: by name, or else in turn.
    taken = set()
    named = [(at, calls, name) for at, calls in unmatched if (name := paired[at][0].get("name"))]
    for at, candidates, name in (*named, *((at, calls, None) for at, calls in unmatched)):
        if at not in taken and (call := candidates.first_open(name)):
            call.results.append(paired[at][0])
            taken.add(at)
    return [entry for index, entry in enumerate(paired) if index not in taken]
