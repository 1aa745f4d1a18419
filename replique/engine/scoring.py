"""Logprobs of given tokens. They are scored as prompt tokens, with the same bits as outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from replique.engine.call import Call
from replique.engine.keywords import naming_keywords
from replique.engine.model import LocalModel
from replique.errors import RequestError
from replique.frontend import Completion, LogprobOptions, Options
from replique.frontend.fields import to_list, token_ids
from replique.frontend.frontend import Prompt

Scores = list[float] | list[list[float]]

_NO_OUTPUT = Options(max_tokens=0, temperature=0)


@dataclass(frozen=True, slots=True)
class ScoreCall:
    call: Call
    rows: list[list[Completion]]
    """For each item, the completions whose scored positions make up its row."""
    is_batch: bool
    as_probabilities: bool
    normalized: bool

    def scores(self) -> Scores:
        rows = [
            [entry.logprob for completion in row for entry in completion.prompt_logprobs]
            for row in self.rows
        ]
        if self.as_probabilities:
            rows = [_softmax(row) if self.normalized else list(map(math.exp, row)) for row in rows]
        return rows if self.is_batch else rows[0]


@naming_keywords()
def score_call(
    model: LocalModel,
    query: Any,
    items: Any,
    labels: Any,
    apply_softmax: bool,
    item_first: bool,
    adapter: Any,
) -> ScoreCall:
    frontend = model.frontend.with_adapter(adapter)
    if labels is None and (apply_softmax or item_first):
        raise RequestError("label_token_ids", "is required with apply_softmax or item_first")
    queries, many_queries = _one_or_many("query", query)
    listed, is_batch = _one_or_many("items", items)
    if many_queries and len(queries) != len(listed):
        raise RequestError("query", f"has {len(queries)} entries for {len(listed)} items")
    label_ids = None if labels is None else _token_ids("label_token_ids", labels)

    rows = []
    for index, item in enumerate(listed):
        context = queries[index if many_queries else 0]
        field = f"items[{index}]" if is_batch else "items"
        if label_ids is None:
            prompt_ids, item_ids = _encode(model, context, True), _encode(model, item, False)
            endings = [item_ids] if item_ids else []
        else:
            prompt_ids = _joined(model, *((item, context) if item_first else (context, item)))
            endings = [[label] for label in label_ids]
        if not prompt_ids:
            raise RequestError("query", "must have a token, since nothing predicts the first")
        logprob_options = LogprobOptions(prompt_logprobs=0, prompt_logprobs_start=len(prompt_ids))
        prompts = [prompt_ids + ending for ending in endings]
        rows.append(
            [frontend.prepare([ids], _NO_OUTPUT, logprob_options, field)[0] for ids in prompts]
        )

    call = Call(model, [each for row in rows for each in row])
    with_labels = label_ids is not None
    return ScoreCall(call, rows, is_batch or with_labels, with_labels, apply_softmax)


def _one_or_many(field: str, value: Any) -> tuple[Sequence[Prompt], bool]:
    value = to_list(value)
    if isinstance(value, list) and all(isinstance(to_list(each), str | list) for each in value):
        return [_prompt(f"{field}[{index}]", each) for index, each in enumerate(value)], True
    return [_prompt(field, value)], False


def _prompt(field: str, value: Any) -> Prompt:
    if not isinstance(value, str):
        return _token_ids(field, value)
    if value.encode(errors="ignore").decode() != value:
        raise RequestError(field, "is not valid Unicode: it has a lone surrogate")
    return value


def _token_ids(field: str, value: Any) -> list[int]:
    try:
        return token_ids(value)
    except ValueError as error:
        raise RequestError(field, str(error)) from None


def _encode(model: LocalModel, part: Prompt, starts_prompt: bool) -> list[int]:
    if isinstance(part, str):
        return model.frontend.tokenizer.encode(part, add_special_tokens=starts_prompt)
    return list(part)


def _joined(model: LocalModel, first: Prompt, second: Prompt) -> list[int]:
    """Two texts are tokenised as one, as SGLang does."""
    if isinstance(first, str) and isinstance(second, str):
        return _encode(model, first + second, True)
    return _encode(model, first, True) + _encode(model, second, False)


def _softmax(logprobs: list[float]) -> list[float]:
    largest = max(logprobs, default=0.0)
    weights = [math.exp(logprob - largest) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
