"""From the arguments of `Engine`'s methods to a `Call`. All is checked before anything runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from replique.engine.call import Call
from replique.engine.keywords import naming_keywords
from replique.engine.model import LocalModel
from replique.engine.no_tokenizer import NO_TOKENIZER
from replique.errors import RequestError
from replique.frontend import Chat, Completion, Frontend, LogprobOptions, sglang
from replique.frontend.chat import ChatSettings
from replique.frontend.fields import Fields, Flag, to_list
from replique.frontend.foreign import HARMLESS, REFUSED
from replique.frontend.options import TopCount
from replique.frontend.pooling import pooler_of
from replique.frontend.sglang_encode import EncodeRequest, encode_result
from replique.settings.flags import suggest

# Scripts often pass SGLang's other arguments as None. `GenerateRequest` says why one is refused.
_GENERATE_ARGUMENTS = {*sglang.GenerateRequest.names(), *REFUSED, *HARMLESS} - {"text"}
_ENCODE_ARGUMENTS = {*EncodeRequest.names(), *EncodeRequest.unsupported, *HARMLESS} - {"text"}


class _ChatLogprobs(Fields):
    return_logprob: Flag = False
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: Flag = False


@naming_keywords()
def generate_call(model: LocalModel, prompt: Any, **arguments: Any) -> Call:
    _check_names("generate", arguments, _GENERATE_ARGUMENTS)
    if (prompt is None) == (arguments.get("input_ids") is None):
        raise RequestError("prompt", "give either prompt or input_ids")
    with _renaming("text", "prompt"):
        request = sglang.GenerateRequest.parse({"text": to_list(prompt), **arguments})
        completions = request.prepare(model.frontend)
    if not model.has_tokenizer:
        refuse_text_options(completions)
    return Call(model, completions, request.result, request.is_batch)


@naming_keywords()
def chat_call(model: LocalModel, messages: Any, sampling_params: Any, **arguments: Any) -> Call:
    adapters = arguments.pop("lora_path", None)
    _check_names("chat", arguments, {*ChatSettings.model_fields, *_ChatLogprobs.model_fields})
    logprobs = _ChatLogprobs.parse(arguments)
    logprob_options = LogprobOptions(logprobs.top_logprobs_num if logprobs.return_logprob else None)
    label = model.frontend.tokenizer.label if logprobs.return_text_in_logprobs else None

    chats, is_batch = parse_conversations(messages, arguments)
    all_options = _options_for_each(sampling_params, len(chats))
    completions = []
    frontends = _frontend_for_each(model, adapters, len(chats))
    for (field, chat), options, frontend in zip(chats.items(), all_options, frontends, strict=True):
        completions += frontend.prepare_chat(chat, options, logprob_options, field)
    is_batch |= len(completions) > 1
    return Call(model, completions, lambda each: sglang.result(each, label), is_batch)


@naming_keywords()
def encode_call(model: LocalModel, prompt: Any, **arguments: Any) -> Call:
    frontend = model.frontend.with_adapter(arguments.pop("lora_path", None))
    _check_names("encode", arguments, _ENCODE_ARGUMENTS)
    result = partial(encode_result, pooler_of(model.frontend))
    request = EncodeRequest.parse({"text": prompt, **arguments})
    if isinstance(prompt, list) and not prompt:
        return Call(model, [], result)
    inputs, is_batch = request.inputs("prompt")
    return Call(model, request.prepare_all(frontend, inputs), result, is_batch)


def parse_conversations(messages: Any, settings: Mapping[str, Any]) -> tuple[dict[str, Chat], bool]:
    """Each chat under the name that errors give it, and whether `messages` is a batch."""
    messages = to_list(messages)
    is_batch = isinstance(messages, list) and all(isinstance(to_list(m), list) for m in messages)
    chats = {}
    for index, conversation in enumerate(messages if is_batch else [messages]):
        field = f"messages[{index}]" if is_batch else "messages"
        with _renaming("messages", field):
            chats[field] = Chat.parse({"messages": to_list(conversation), **settings})
    return chats, is_batch


@contextmanager
def _renaming(field: str, argument: str) -> Iterator[None]:
    """Report an error in a field of the request under the name of `Engine`'s argument."""
    try:
        yield
    except RequestError as error:
        name, bracket, rest = error.field.partition("[")
        if name != field:
            raise
        raise error.at(argument + bracket + rest) from None


def _options_for_each(given: Any, count: int) -> list[sglang.SamplingOptions]:
    if not isinstance(given, list | tuple):
        return [sglang.SamplingOptions.parse(given or {}, "sampling_params")] * count
    if len(given) != count:
        raise RequestError("sampling_params", f"has {len(given)} entries for {count} conversations")
    return [
        sglang.SamplingOptions.parse(each or {}, f"sampling_params[{index}]")
        for index, each in enumerate(given)
    ]


def _frontend_for_each(model: LocalModel, adapters: Any, count: int) -> list[Frontend]:
    if not isinstance(adapters, list | tuple):
        return [model.frontend.with_adapter(adapters)] * count
    if len(adapters) != count:
        raise RequestError("lora_path", f"has {len(adapters)} entries for {count} conversations")
    return [model.frontend.with_adapter(each) for each in adapters]


def _check_names(method: str, arguments: Mapping[str, Any], known: Iterable[str]) -> None:
    for name in arguments.keys() - known:
        hint = suggest(name, known) or "see docs/offline.md."
        if method != "encode" and name in sglang.SamplingOptions.names():
            hint = "it belongs in sampling_params."
        raise TypeError(f"Engine.{method} has no argument {name}; {hint}")


def refuse_text_options(completions: Sequence[Completion]) -> None:
    """For a model that has no tokenizer."""
    for options in (completion.options for completion in completions):
        if options.stop:
            raise RequestError(options.field_path("stop"), NO_TOKENIZER)
        if answer := options.answer(options.path):
            raise RequestError(answer.field, NO_TOKENIZER)
