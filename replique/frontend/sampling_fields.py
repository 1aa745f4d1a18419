"""A request's sampling fields, made from the options that `SamplingParams` declares."""

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, create_model

from replique.core.options import Option
from replique.core.request import SAMPLING_FIELDS, SAMPLING_OPTIONS
from replique.core.shared import SharedDict, SharedTuple
from replique.core.validation import check_entry_count
from replique.frontend.fields import Fields, Flag, Integer, Number, TokenIds

_JSON_TYPES: dict[Any, Any] = {
    float: Number,
    int: Integer,
    int | None: Integer,
    bool: Flag,
    Mapping[int, float]: Annotated[dict[int, Number], AfterValidator(lambda d: SharedDict(d))],
    tuple[int, ...]: Annotated[TokenIds, AfterValidator(lambda ids: SharedTuple(ids))],
}


def _field(name: str, option: Option) -> Any:
    def count_first(value: Any) -> Any:
        if isinstance(value, Sized):  # pydantic would read every entry before it counted them.
            check_entry_count("", value, option)
        return value

    kind = _JSON_TYPES[SAMPLING_FIELDS[name].type]
    if option.max_entries is not None:
        kind = Annotated[kind, BeforeValidator(count_first)]
    names = option.aliases if name in option.aliases else (name, *option.aliases)
    return kind | None, Field(None, validation_alias=AliasChoices(*names))


if TYPE_CHECKING:

    class SamplingFields(Fields):
        """Those that the frontend reads by name. An option that is not given is None."""

        temperature: float | None = None
        seed: int | None = None
        max_tokens: int | None = None
        min_tokens: int | None = None

else:
    SamplingFields = create_model(
        "SamplingFields",
        __base__=Fields,
        **{name: _field(name, option) for name, option in SAMPLING_OPTIONS.items()},
    )
