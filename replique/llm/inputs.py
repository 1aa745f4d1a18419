"""vLLM's forms of a prompt, and its `tokenization_kwargs`."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import ConfigDict, Field

from replique.errors import RequestError
from replique.frontend.fields import Fields, Flag, Integer, Text, TokenIds, join_path, to_list
from replique.frontend.options import CacheSalt


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Returned with the output. The model sees only the ids."""
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt

_REFUSED = {
    "multi_modal_data": "images, audio and video are not supported",
    "prompt_embeds": "embeddings as input are not supported; give text or token ids",
    "encoder_prompt": "encoder-decoder models are not supported",
    "token_type_ids": "is for a kind of model that is not supported",
}


class Prompt(Fields):
    """Any `PromptType`, checked."""

    model_config = ConfigDict(extra="forbid")

    prompt: Text | None = None
    prompt_token_ids: TokenIds | None = None
    cache_salt: CacheSalt = ""
    # These have no effect without media.
    media_io_kwargs: Any = None
    mm_processor_kwargs: Any = None
    multi_modal_uuids: Any = None

    @classmethod
    def of(cls, value: Any, path: str) -> Self:
        if not isinstance(value, Mapping):
            value = {"prompt" if isinstance(value, str) else "prompt_token_ids": value}
        for name, reason in _REFUSED.items():
            if to_list(value.get(name)):
                raise RequestError(join_path(path, name), reason)
        prompt = cls.parse({key: value[key] for key in value if key not in _REFUSED}, path)
        if prompt.prompt is None and prompt.prompt_token_ids is None:
            raise RequestError(path, "must be text, token ids, a TextPrompt or a TokensPrompt")
        return prompt

    @property
    def content(self) -> str | list[int]:
        return (self.prompt or "") if self.prompt_token_ids is None else self.prompt_token_ids


def read_prompts(given: Any) -> dict[str, Prompt]:
    """One prompt or many, each under the name that errors give it."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return {"prompts": Prompt.of(given, "prompts")}
    listed = list(to_list(given))
    if listed and isinstance(listed[0], Integral):
        return {"prompts": Prompt.of(listed, "prompts")}
    return {f"prompts[{n}]": Prompt.of(each, f"prompts[{n}]") for n, each in enumerate(listed)}


class TokenizationKwargs(Fields):
    model_config = ConfigDict(extra="forbid")

    add_special_tokens: Flag | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncation: Literal[True, False, "longest_first", "do_not_truncate"] = False
    max_length: Annotated[Integer, Field(ge=1)] | None = None
    padding: Literal[False, "do_not_pad"] = False

    def as_options(self) -> dict[str, Any]:
        own = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
        options = self.model_dump(include=own, exclude_none=True)
        if self.truncation in (True, "longest_first"):
            options["truncate_prompt_tokens"] = self.max_length or -1
        elif self.max_length is not None:
            raise RequestError("tokenization_kwargs.max_length", "needs truncation=True")
        return options
