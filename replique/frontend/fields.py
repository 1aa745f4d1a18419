"""Reading callers' JSON into typed models, with errors that name the field as they wrote it."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from operator import countOf
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    Strict,
    ValidationError,
)
from pydantic import model_validator as validator

from replique.core.shared import shared_ids
from replique.errors import Message, RequestError
from replique.frontend.foreign import HARMLESS, REFUSED_EVEN_IF_EMPTY

MAX_FIELDS = 1024


class Fields(BaseModel):
    """A JSON object in which null means "not given", as it does to clients."""

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        """Read `value`, which stands at `path` in the request, or raise `RequestError`."""
        try:
            return cls.model_validate(value)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
            field = join_path(path, *error["loc"])
            context = error.get("ctx", {})
            if isinstance(cause := context.get("error"), RequestError):
                raise cause.at(join_path(field, cause.field)) from None  # Its path was relative.
            reason = _REASONS.get(error["type"])
            raise RequestError(
                field, reason.format(**context) if reason else error["msg"]
            ) from None

    @classmethod
    @cache
    def aliases(cls) -> dict[str, list[str]]:
        """For each field, the names that a request may give it."""
        return {
            name: [str(choice) for choice in field.validation_alias.choices]
            if isinstance(field.validation_alias, AliasChoices)
            else [name]
            for name, field in cls.model_fields.items()
        }

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(each for names in cls.aliases().values() for each in names)

    @validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, (dict, Mapping)):  # The first is far quicker to test.
            if len(value) > MAX_FIELDS:  # pydantic would build an error for each unknown one.
                raise RequestError("", f"an object may have at most {MAX_FIELDS} fields")
            return {key: item for key, item in value.items() if item is not None}
        return value


class CheckedFields(Fields):
    """Also refuses a typo of one of its names, and each option that is `unsupported`."""

    unsupported: ClassVar[Mapping[str, str | Message]] = {}
    """Options of other servers that would change the answer, with the reason for refusing each."""

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        if isinstance(value, Mapping) and len(value) <= MAX_FIELDS:  # Others are refused below.
            check_names(value, cls.names(), cls.unsupported, path)
        return super().parse(value, path)


_REASONS = {
    "missing": "is required",
    "model_type": "must be an object",
    "dict_type": "must be an object",
    "list_type": "must be an array",
    "string_type": "must be a string",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
    "int_type": "must be an integer",
    "int_parsing": "must be an integer",
    "float_type": "must be a number",
    "literal_error": "must be {expected}",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be less than {lt}",
    "too_short": "must have {min_length} or more entries",
    "too_long": "must have at most {max_length} entries",
    "string_too_short": "must have {min_length} or more characters",
    "string_too_long": "must have at most {max_length} characters",
    "string_unicode": "is not valid Unicode: it has a lone surrogate",
    "extra_forbidden": "is not a known option",
    "value_error": "{error}",
}
"""By pydantic's type of error."""


def check_names(
    value: Mapping[str, Any],
    known: Collection[str],
    unsupported: Mapping[str, str | Message],
    path: str,
) -> None:
    """Refuse each `unsupported` option with its reason, and each typo of a `known` one."""
    unknown = [name for name in value if name not in known]
    for name in unknown:
        if name in unsupported and _asks_for_something(name, value[name]):
            raise RequestError(join_path(path, name), unsupported[name])
    # Clients add harmless fields of their own, but ignoring a typo would lose an option.
    unknown = [name for name in unknown if name not in unsupported and name not in HARMLESS]
    for name in unknown[: len(known)]:  # Each takes time, and a request may have many tools.
        close = get_close_matches(str(name)[:64], known, n=1, cutoff=0.87)
        if close and value[name] is not None:
            raise RequestError(
                join_path(path, name), f"is not a known option; did you mean {close[0]}?"
            )


def _asks_for_something(name: str, value: Any) -> bool:
    return value is not None if name in REFUSED_EVEN_IF_EMPTY else bool(to_list(value))


def join_path(path: str, *steps: str | int) -> str:
    for step in steps:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step and step != "[key]":
            path += step if not path or step.startswith("[") else f".{step}"
    return path


def wrap_string(value: Any) -> Any:
    """Wrap a lone string, for fields that take one or several."""
    return [value] if isinstance(value, str) else value


def to_list(value: Any) -> Any:
    """Tuples, sets, NumPy arrays and tensors, which `Engine`'s callers pass, as lists."""
    if isinstance(value, tuple | range | set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def token_ids(value: Any) -> list[int]:
    value = to_list(value)
    if not isinstance(value, list):
        raise ValueError("must be an array of token ids")
    if countOf(map(type, value), int) == len(value):
        return value
    if all(isinstance(item, Integral) and not isinstance(item, bool) for item in value):
        return [int(item) for item in value]
    raise ValueError("must be an array of token ids, which are integers")


def token_id_lists(value: Any) -> list[list[int]]:
    """One array of token ids, or an array of them."""
    value = to_list(value)
    nested = isinstance(value, list) and value and isinstance(to_list(value[0]), list)
    return [token_ids(item) for item in value] if nested else [token_ids(value)]


def prompt_id_lists(value: Any) -> list[Sequence[int]]:
    """Copied now as they will be held, so that the request's own lists can go."""
    return list(map(shared_ids, token_id_lists(value)))


def _whole_number(value: Any) -> Any:
    # Some languages' JSON writers have only floats.
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def _number(value: Any) -> Any:
    return value if isinstance(value, int) or not isinstance(value, Real) else float(value)


Integer = Annotated[int, Strict(), BeforeValidator(_whole_number)]
Number = Annotated[float, Strict(), BeforeValidator(_number)]
Flag = Annotated[bool, Strict()]
Text = Annotated[str, Strict()]
TokenIds = Annotated[list[int], PlainValidator(token_ids)]
