"""The options that every route and `Engine` accept, under any of their aliases."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, PrivateAttr

from replique.core.pooling import PoolingParams
from replique.core.request import MAX_LOGPROBS
from replique.core.shared import SharedList
from replique.frontend.fields import (
    CheckedFields,
    Flag,
    Integer,
    Text,
    TokenIds,
    join_path,
    token_id_lists,
    wrap_string,
)
from replique.frontend.foreign import REFUSED
from replique.frontend.sampling_fields import SamplingFields
from replique.frontend.structured import ConstraintFields

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 128
MAX_STOP_LENGTH = 1024

TopCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]
CacheSalt = Annotated[Text, Field(max_length=1024)]
CACHE_SALT_NAMES = AliasChoices("cache_salt", "extra_key")
_StopString = Annotated[Text, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[
    list[_StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(wrap_string)
]


class LogprobOptions(NamedTuple):
    """Which logprobs to report. The fields are those of `SamplingParams`."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 1
    sampling_mask: bool = False


def _drafts(value: Any) -> list[list[int]]:
    if isinstance(value, list) and len(value) > MAX_CHOICES and isinstance(value[0], list):
        raise ValueError(f"must have at most {MAX_CHOICES} lists, one for each choice")
    return [SharedList(draft) for draft in token_id_lists(value)]


def _aliased(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Options(SamplingFields, ConstraintFields, CheckedFields):
    """How to sample and when to stop: the fields of `SamplingParams`, and the frontend's own."""

    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: StopStrings = Field(default_factory=list)
    include_stop_str_in_output: Flag | None = _aliased("include_stop_str_in_output", "no_stop_trim")
    skip_special_tokens: Flag = True
    finish_within_limit: Flag = False
    thinking_token_budget: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None
    """-1 is no budget."""

    add_special_tokens: Flag | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    draft_token_ids: Annotated[list[list[int]], PlainValidator(_drafts)] | None = None
    resume_token_ids: TokenIds | None = None
    """Output that the reply goes on from, and does not repeat."""
    cache_salt: CacheSalt = Field(default="", validation_alias=CACHE_SALT_NAMES)
    priority: Integer = 0

    unsupported: ClassVar[Mapping[str, str]] = REFUSED
    parses_reply: ClassVar[bool] = True
    """If not, reasoning and tool calls stay in the text, as the model wrote them."""

    _path: str = PrivateAttr("")
    _given: frozenset[str] = PrivateAttr(frozenset())
    _default_max_tokens: int | None = PrivateAttr(None)
    _pooling: PoolingParams | None = PrivateAttr(None)

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        options = super().parse(value, path)
        options._path = path
        options._given = frozenset(name for name, item in value.items() if item is not None)
        return options

    @classmethod
    def for_pooling(cls, params: PoolingParams, **fields: Any) -> Self:
        """For prompts that are pooled, and have no output."""
        options = cls(max_tokens=0, temperature=0, **fields)
        options._pooling = params
        return options

    @property
    def pooling(self) -> PoolingParams | None:
        return self._pooling

    @property
    def path(self) -> str:
        """The path of these options in the request, such as `sampling_params[2]`."""
        return self._path

    @property
    def default_max_tokens(self) -> int | None:
        """The token limit of a request that sets none. It applies only if the context has room."""
        return self._default_max_tokens

    def field_path(self, name: str) -> str:
        """The path of an option in the request, with the alias that the caller used."""
        names = self.aliases().get(name)
        if names is None:
            return name
        return join_path(self._path, next((each for each in names if each in self._given), name))
