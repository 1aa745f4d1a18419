"""From a caller's options to a worker's sampling parameters."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.core.validation import output_limit
from replique.errors import RequestError, StartupError
from replique.frontend.options import LogprobOptions, Options
from replique.runtime.hub import read_json

_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling options that the model's authors recommend."""
    path = folder / "generation_config.json"
    config = read_json(path)
    try:
        options = Options.parse({name: config.get(name) for name in _DEFAULTED})
    except RequestError as error:
        raise StartupError(f"{path} is wrong ({error}); correct it.") from error
    return options.model_dump(include=set(_DEFAULTED), exclude_none=True)


def random_seed() -> int:
    return secrets.randbits(53)  # What a JavaScript client can send back unchanged.


def sampling_params(
    options: Options,
    logprob_options: LogprobOptions,
    defaults: Mapping[str, Any],
    draw_seed: Callable[[], int],
) -> tuple[SamplingParams, int | None]:
    """The parameters of choice 0, and the seed to report."""
    given = {name: value for name in _DEFAULTED if (value := getattr(options, name)) is not None}
    sampling = SamplingParams(
        **{**defaults, **given},
        **asdict(logprob_options),
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        logit_bias=options.logit_bias,
        max_tokens=options.max_tokens,
        min_tokens=options.min_tokens or 0,
        ignore_eos=options.ignore_eos,
        stop_token_ids=tuple(options.stop_token_ids),
    )
    seed = options.seed
    if seed is None and sampling.temperature != 0 and sampling.top_k != 1:
        seed = draw_seed()
    return replace(sampling, seed=seed or 0, top_k=max(sampling.top_k, 0)), seed


def stages_with_optional_calls(
    request: GenerationRequest, model: WorkerInfo
) -> list[GenerationRequest]:
    """Honour `min_tokens` and `ignore_eos` where the model may write either text or calls.

    Forbidding the end token would leave no token at all after a finished call. Biasing against it
    keeps text going, and lets a call end. Past `min_tokens`, a second request resumes without it.
    """
    sampling = request.sampling
    if not sampling.min_tokens and not sampling.ignore_eos:
        return [request]
    against_ending = {**sampling.logit_bias, **dict.fromkeys(model.eos_token_ids, -100.0)}
    last = replace(sampling, min_tokens=0, ignore_eos=False)
    if sampling.ignore_eos:
        last = replace(last, logit_bias=against_ending)
    if not sampling.min_tokens:
        return [replace(request, sampling=last)]
    first = replace(
        last, logit_bias=against_ending, stop_token_ids=(), max_tokens=sampling.min_tokens
    )
    if sampling.min_tokens == output_limit(request, model.max_model_len):
        return [replace(request, sampling=first)]
    last = replace(last, prompt_logprobs=None)
    return [replace(request, sampling=first), replace(request, sampling=last)]
