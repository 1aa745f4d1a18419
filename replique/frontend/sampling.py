"""From a caller's options to a worker's sampling parameters."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from replique.core.request import (
    SAMPLING_FIELDS,
    SAMPLING_OPTIONS,
    GenerationRequest,
    SamplingParams,
    WorkerInfo,
)
from replique.core.shared import SharedDict
from replique.core.validation import check_range, output_limit
from replique.errors import RequestError, Setting, StartupError
from replique.frontend.options import LogprobOptions, Options
from replique.runtime.hub import read_json


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling options that the model's authors recommend."""
    path = folder / "generation_config.json"
    config = read_json(path)
    names = [name for name, option in SAMPLING_OPTIONS.items() if option.model_default]
    try:
        return _checked({name: config.get(name) for name in names})
    except RequestError as error:
        raise StartupError(f"{path} is wrong ({error}); correct it.") from error


def suppressed_tokens(folder: Path) -> list[int]:
    """Those that the model must never write, such as Gemma 4's markers for images and sound."""
    path = folder / "generation_config.json"
    tokens = read_json(path).get("suppress_tokens") or []
    if not isinstance(tokens, list) or not all(type(each) is int and each >= 0 for each in tokens):
        raise StartupError(f"{path} is wrong (suppress_tokens must list token ids); correct it.")
    return sorted(set(tokens))


def overridden_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `--override-generation-config`: a model's own, and any other float."""
    names = [
        name
        for name, option in SAMPLING_OPTIONS.items()
        if option.model_default or SAMPLING_FIELDS[name].type is float
    ]
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        for name in sorted(given.keys() - names):
            raise RequestError(name, f"is not one of {', '.join(names)}; send it with each request")
        return _checked(given)
    except RequestError as error:
        raise StartupError(Setting("--override-generation-config"), f": {error}.") from error


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _given(Options.parse(values))
    for name, value in _without_off(defaults).items():
        check_range(name, value, SAMPLING_OPTIONS[name])
    return defaults


def random_seed() -> int:
    return secrets.randbits(53)  # What a JavaScript client can send back unchanged.


def sampling_params(
    options: Options,
    logprob_options: LogprobOptions,
    defaults: Mapping[str, Any],
    draw_seed: Callable[[], int],
) -> tuple[SamplingParams, int | None]:
    """The parameters of choice 0, and the seed to report."""
    values = _without_off({**defaults, **_given(options)})
    sampling = SamplingParams(**values, **logprob_options._asdict())
    seed = options.seed
    if seed is None and sampling.temperature != 0 and sampling.top_k != 1:
        seed = draw_seed()
        sampling = replace(sampling, seed=seed)
    return sampling, seed


def with_suppressed(
    sampling: SamplingParams, tokens: list[int], model: WorkerInfo
) -> SamplingParams:
    """A request's own bias for one of them comes first."""
    biases = {token: -100.0 for token in tokens if token < model.vocab_size}
    return replace(sampling, logit_bias=SharedDict({**biases, **sampling.logit_bias}))


def with_processed_logprobs(sampling: SamplingParams) -> SamplingParams:
    """Without a filter there is no sampling mask, since it would be the whole vocabulary."""
    filters = sampling.temperature > 0 and (sampling.top_k or sampling.top_p < 1 or sampling.min_p)
    if sampling.sampling_mask and filters:
        return replace(sampling, logprobs=sampling.logprobs or 0, processed_logprobs=True)
    return replace(sampling, processed_logprobs=sampling.logprobs is not None, sampling_mask=False)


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
    against_ending = SharedDict(
        {**sampling.logit_bias, **dict.fromkeys(model.eos_token_ids, -100.0)}
    )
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


def _given(options: Options) -> dict[str, Any]:
    return {
        name: value for name in SAMPLING_OPTIONS if (value := getattr(options, name)) is not None
    }


def _without_off(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != SAMPLING_OPTIONS[name].off}
