"""The checks that every request passes before it is queued, whoever sent it."""

from collections.abc import Collection

from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.errors import ContextLengthError, RequestError

MAX_BIASES = 2**15
MAX_LOGPROBS = 128
MAX_STOP_TOKEN_IDS = 1024

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1000),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**63 - 1),
    "choice": (0, 2**31 - 1),
    "repetition_penalty": (0.001, 1000),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs_start": (1, 2**31 - 1),
}


def validate(request: GenerationRequest, model: WorkerInfo) -> None:
    """Raise a `RequestError` naming the first field that this model cannot serve."""
    _check_sampling(request.sampling, model.vocab_size)
    _check_lengths(request, model.max_model_len)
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


def output_limit(request: GenerationRequest, max_model_len: int) -> int:
    """The most output tokens that the request may have, resumed ones included."""
    limit = request.sampling.max_tokens
    return max_model_len - len(request.prompt_ids) if limit is None else limit


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        invalid = next(token for token in token_ids if not 0 <= token < vocab_size)
        raise RequestError(
            field, f"token id {invalid} is outside the vocabulary (0 to {vocab_size - 1})"
        )


def _check_sampling(sampling: SamplingParams, vocab_size: int) -> None:
    for name, (low, high) in _RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not low <= value <= high:
            raise RequestError(name, f"must be between {low} and {high}, got {value}")
    if len(sampling.logit_bias) > MAX_BIASES:
        raise RequestError("logit_bias", f"must have at most {MAX_BIASES} entries")
    check_token_ids("logit_bias", sampling.logit_bias, vocab_size)
    for token_id, bias in sampling.logit_bias.items():
        if not -100 <= bias <= 100:
            raise RequestError(
                f"logit_bias.{token_id}", f"must be between -100 and 100, got {bias}"
            )
    if len(sampling.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise RequestError("stop_token_ids", f"at most {MAX_STOP_TOKEN_IDS} are allowed")
    check_token_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)


def _check_lengths(request: GenerationRequest, max_model_len: int) -> None:
    prompt = len(request.prompt_ids)
    limit = output_limit(request, max_model_len)
    if not prompt:
        raise RequestError("prompt", "must have at least one token")
    if prompt + (request.sampling.max_tokens != 0) > max_model_len:
        raise ContextLengthError.of("prompt", f"has {prompt} tokens", max_model_len, "shorten it")
    if prompt + limit > max_model_len:
        raise ContextLengthError.of(
            "max_tokens",
            f"asks for {limit} tokens after a prompt of {prompt}",
            max_model_len,
            f"ask for at most {max_model_len - prompt}",
        )
    if request.sampling.min_tokens > limit:
        raise RequestError("min_tokens", f"must not be above the output limit of {limit}")
    if request.resume_ids and len(request.resume_ids) >= limit:
        raise RequestError("resume_ids", f"already fills the output limit of {limit}")
