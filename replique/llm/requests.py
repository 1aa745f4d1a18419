"""From the arguments of `LLM.generate` and `LLM.chat` to checked requests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replique.engine.model import LocalModel
from replique.engine.prompts import parse_conversations, refuse_text_options
from replique.errors import RequestError, StartupError
from replique.frontend.fields import to_list
from replique.llm.inputs import TokenizationKwargs, read_prompts
from replique.llm.lora import ChooseAdapter
from replique.llm.outputs import PreparedRequest
from replique.llm.sampling_params import LLMOptions


@dataclass(frozen=True, slots=True)
class CallOptions:
    """What `generate` and `chat` share. The first three may be lists, one for each prompt."""

    sampling_params: Any
    priority: Any
    lora_request: Any
    tokenization_kwargs: Mapping[str, Any] | None

    def for_each(self, cache_salts: Sequence[str]) -> list[LLMOptions]:
        """The options of as many prompts as there are salts."""
        count = len(cache_salts)
        kwargs = TokenizationKwargs.parse(self.tokenization_kwargs or {}, "tokenization_kwargs")
        tokenization = kwargs.as_options()
        all_params = for_each("sampling_params", self.sampling_params, count)
        priorities = for_each("priority", self.priority, count)
        is_list = _is_list(self.sampling_params)

        # Prompts with equal options share them, so that a batch holds one copy of its schema.
        shared: dict[tuple[int, str, str], LLMOptions] = {}
        options = []
        for index, (params, priority, salt) in enumerate(
            zip(all_params, priorities, cache_salts, strict=True)
        ):
            if (key := (id(params), repr(priority), salt)) not in shared:
                path = f"sampling_params[{index}]" if is_list else "sampling_params"
                shared[key] = LLMOptions.of(
                    params, path, priority=priority, cache_salt=salt, **tokenization
                )
            options.append(shared[key])
        return options


def prepare_prompts(
    model: LocalModel, given: Any, call: CallOptions, choose: ChooseAdapter
) -> list[PreparedRequest]:
    prompts = read_prompts(given)
    all_options = call.for_each([prompt.cache_salt for prompt in prompts.values()])
    requests = []
    loras = for_each("lora_request", call.lora_request, len(prompts))
    for (field, prompt), options, lora in zip(prompts.items(), all_options, loras, strict=True):
        frontend = choose(model.frontend, lora)
        choices = frontend.prepare([prompt.content], options, options.logprob_options, field)
        if not model.has_tokenizer:
            refuse_text_options(choices)
        requests.append(PreparedRequest(prompt.prompt, options, choices, frontend, lora))
    return requests


def prepare_chats(
    model: LocalModel,
    messages: Any,
    call: CallOptions,
    chat_template: str | None,
    settings: Mapping[str, Any],
    choose: ChooseAdapter,
) -> list[PreparedRequest]:
    """`settings` are the fields of `ChatSettings`."""
    try:
        frontend = model.frontend_for(chat_template)
    except StartupError as error:
        raise RequestError("chat_template", error.message.with_keywords()) from None
    chats, _ = parse_conversations(messages, settings)
    requests = []
    all_options = call.for_each([""] * len(chats))
    loras = for_each("lora_request", call.lora_request, len(chats))
    for (field, chat), options, lora in zip(chats.items(), all_options, loras, strict=True):
        choices = choose(frontend, lora).prepare_chat(chat, options, options.logprob_options, field)
        prompt = frontend.tokenizer.decode(choices[0].prompt_ids)
        requests.append(PreparedRequest(prompt, options, choices, frontend, lora))
    return requests


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def for_each(name: str, value: Any, count: int) -> list[Any]:
    if not _is_list(value := to_list(value)):
        return [value] * count
    if len(listed := list(value)) != count:
        raise RequestError(name, f"has {len(listed)} entries for {count} prompts")
    return listed
