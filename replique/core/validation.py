"""The checks that every request passes before it is queued, whoever sent it."""

import math
import struct
from collections.abc import Collection, Mapping, Sized
from contextlib import suppress

import numpy as np

from replique.core.adapters import UnknownAdapterError
from replique.core.options import Range
from replique.core.pooling import MAX_POOLED_VALUES, Pooler, PoolingParams
from replique.core.request import SAMPLING_FIELDS, GenerationRequest, SamplingParams, WorkerInfo
from replique.core.shared import id_bytes, once
from replique.errors import ContextLengthError, Message, Overflow, RequestError, Setting

_PRIORITIES = Range(-(2**63), 2**63 - 1)


def validate(request: GenerationRequest, model: WorkerInfo) -> None:
    """Raise a `RequestError` naming the first field that this model cannot serve."""
    check_model_kind(model, pools=request.pooling is not None)
    if request.adapter and not model.control.adapter(request.adapter):
        raise UnknownAdapterError.of("model", request.adapter)
    _check_context(request, model.max_model_len)
    _check_sampling(request.sampling, model.vocab_size)
    check_range("priority", request.priority, _PRIORITIES)
    _check_output_limit(request, output_limit(request, model.max_model_len))
    check_token_ids("prompt", request.prompt_ids, model.vocab_size)
    check_token_ids("resume_ids", request.resume_ids, model.vocab_size)
    check_token_ids("draft_token_ids", request.draft_ids, model.vocab_size)
    if request.grammar is not None and request.sampling.min_tokens:
        raise RequestError(
            "min_tokens",
            "a constraint decides where output ends; put the minimum in the constraint",
        )
    if request.grammar and request.grammar.finish_within and request.sampling.ignore_eos:
        raise RequestError("ignore_eos", "cannot be combined with finish_within_limit; drop one")
    if request.pooling and model.pooler:
        _check_pooling(request, request.pooling, model.pooler)


def check_model_kind(model: WorkerInfo, pools: bool) -> None:
    if pools and model.pooler is None:
        reason = Message(
            "generates text, and gives no scores or embeddings; serve a reward or embedding "
            "model, or start this one with ",
            Setting("--runner", "pooling"),
        )
        raise RequestError("model", reason)
    if model.pooler and not pools:
        calls = "/classify, /pooling" if model.pooler.classifies else "/v1/embeddings, /pooling"
        raise RequestError(
            "model", f"is a pooling model, which generates no text; use {calls} or encode()"
        )


def check_pooling_params(params: PoolingParams, pooler: Pooler) -> None:
    if params.task not in pooler.tasks:
        tasks = " and ".join(pooler.tasks)
        raise RequestError("task", f"this model serves {tasks}, and not {params.task:.40}")
    if params.dimensions is not None:
        if pooler.classifies:
            raise RequestError("dimensions", "is for embedding models, and this one gives scores")
        check_range("dimensions", params.dimensions, Range(1, pooler.width))


def output_limit(request: GenerationRequest, max_model_len: int) -> int:
    """The most output tokens that the request may have, resumed ones included."""
    limit = request.sampling.max_tokens
    return max_model_len - len(request.prompt_ids) if limit is None else limit


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and (invalid := once(_first_invalid_id, token_ids, vocab_size)) is not None:
        raise RequestError(
            field, f"token id {invalid} is outside the vocabulary (0 to {vocab_size - 1})"
        )


def check_range(field: str, value: float, rule: Range) -> None:
    if not rule.low <= value <= rule.high:
        raise RequestError(field, f"must be between {rule.low} and {rule.high}, got {value}")


def check_entry_count(field: str, entries: Sized, rule: Range) -> None:
    if rule.max_entries is not None and len(entries) > rule.max_entries:
        raise RequestError(field, f"must have at most {rule.max_entries} entries")


def _check_sampling(sampling: SamplingParams, vocab_size: int) -> None:
    if sampling.processed_logprobs and sampling.logprobs is None:
        raise RequestError("processed_logprobs", "needs logprobs")
    if sampling.sampling_mask and not sampling.processed_logprobs:
        raise RequestError("sampling_mask", "needs processed_logprobs")
    for name, (_, rule) in SAMPLING_FIELDS.items():
        value = getattr(sampling, name)
        if value is None:
            continue
        if rule.max_entries is None:
            check_range(name, value, rule)
        elif value:
            check_entry_count(name, value, rule)
            check_token_ids(name, value, vocab_size)
            if isinstance(value, Mapping) and (entry := once(_first_out_of_range, value, rule)):
                check_range(f"{name}.{entry[0]}", entry[1], rule)


def _check_pooling(request: GenerationRequest, params: PoolingParams, pooler: Pooler) -> None:
    check_pooling_params(params, pooler)
    sampling = request.sampling
    scores_prompt = sampling.prompt_logprobs is not None
    if sampling.max_tokens != 0 or scores_prompt or request.grammar or request.draft_ids:
        raise RequestError("pooling", "cannot be combined with output, logprobs or a grammar")
    values = math.prod(pooler.shape(params, request.prompt_ids))
    if not values:
        raise RequestError("prompt", f"has no step; end each with the token {pooler.step_tag_id}")
    if values > MAX_POOLED_VALUES:
        limit = f"the limit is {MAX_POOLED_VALUES}"
        raise RequestError("prompt", f"would give {values} values, and {limit}; shorten it")


def _first_invalid_id(token_ids: Collection[int], vocab_size: int) -> int | None:
    with suppress(struct.error):
        if np.frombuffer(id_bytes(token_ids), np.uint32).max() < vocab_size:
            return None
    return next((token for token in token_ids if not 0 <= token < vocab_size), None)


def _first_out_of_range(values: Mapping[int, float], rule: Range) -> tuple[int, float] | None:
    return next((each for each in values.items() if not rule.low <= each[1] <= rule.high), None)


def _check_context(request: GenerationRequest, max_model_len: int) -> None:
    prompt = len(request.prompt_ids)
    limit = output_limit(request, max_model_len)
    if not prompt:
        raise RequestError("prompt", "must have at least one token")
    if prompt + (request.sampling.max_tokens != 0) > max_model_len:
        raise ContextLengthError.of(
            "prompt", f"has {prompt} tokens", max_model_len, "shorten it"
        ).counting(Overflow(prompt, limit, max_model_len))
    for field, output in (("max_tokens", limit), ("min_tokens", request.sampling.min_tokens)):
        if prompt + output > max_model_len:
            raise ContextLengthError.of(
                field,
                f"asks for {output} tokens after a prompt of {prompt}",
                max_model_len,
                f"ask for at most {max_model_len - prompt}",
            ).counting(Overflow(prompt, output, max_model_len))


def _check_output_limit(request: GenerationRequest, limit: int) -> None:
    if request.sampling.min_tokens > limit:
        raise RequestError("min_tokens", f"must not be above the output limit of {limit}")
    if request.resume_ids and len(request.resume_ids) >= limit:
        raise RequestError("resume_ids", f"already fills the output limit of {limit}")
