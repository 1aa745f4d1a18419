from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GrammarSpec(_message.Message):
    __slots__ = ("constraint", "finish_within", "thinking_budget")
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    FINISH_WITHIN_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    constraint: Constraint
    finish_within: int
    thinking_budget: int
    def __init__(self, constraint: _Optional[_Union[Constraint, _Mapping]] = ..., finish_within: _Optional[int] = ..., thinking_budget: _Optional[int] = ...) -> None: ...

class Constraint(_message.Message):
    __slots__ = ("json_schema", "regex", "choice", "ebnf", "control_token", "concat", "either", "repeat", "free_text", "thinking")
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    EBNF_FIELD_NUMBER: _ClassVar[int]
    CONTROL_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CONCAT_FIELD_NUMBER: _ClassVar[int]
    EITHER_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    FREE_TEXT_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    json_schema: JsonSchema
    regex: Regex
    choice: Choice
    ebnf: Ebnf
    control_token: int
    concat: Constraints
    either: Constraints
    repeat: Constraint
    free_text: FreeText
    thinking: Thinking
    def __init__(self, json_schema: _Optional[_Union[JsonSchema, _Mapping]] = ..., regex: _Optional[_Union[Regex, _Mapping]] = ..., choice: _Optional[_Union[Choice, _Mapping]] = ..., ebnf: _Optional[_Union[Ebnf, _Mapping]] = ..., control_token: _Optional[int] = ..., concat: _Optional[_Union[Constraints, _Mapping]] = ..., either: _Optional[_Union[Constraints, _Mapping]] = ..., repeat: _Optional[_Union[Constraint, _Mapping]] = ..., free_text: _Optional[_Union[FreeText, _Mapping]] = ..., thinking: _Optional[_Union[Thinking, _Mapping]] = ...) -> None: ...

class Constraints(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Constraint]
    def __init__(self, parts: _Optional[_Iterable[_Union[Constraint, _Mapping]]] = ...) -> None: ...

class JsonSchema(_message.Message):
    __slots__ = ("source", "field", "listed_keys_only", "plain_integers", "any_key_order", "relax", "tagged_arguments", "bare_keys")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    LISTED_KEYS_ONLY_FIELD_NUMBER: _ClassVar[int]
    PLAIN_INTEGERS_FIELD_NUMBER: _ClassVar[int]
    ANY_KEY_ORDER_FIELD_NUMBER: _ClassVar[int]
    RELAX_FIELD_NUMBER: _ClassVar[int]
    TAGGED_ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    BARE_KEYS_FIELD_NUMBER: _ClassVar[int]
    source: str
    field: str
    listed_keys_only: bool
    plain_integers: bool
    any_key_order: bool
    relax: bool
    tagged_arguments: TaggedArguments
    bare_keys: BareKeys
    def __init__(self, source: _Optional[str] = ..., field: _Optional[str] = ..., listed_keys_only: _Optional[bool] = ..., plain_integers: _Optional[bool] = ..., any_key_order: _Optional[bool] = ..., relax: _Optional[bool] = ..., tagged_arguments: _Optional[_Union[TaggedArguments, _Mapping]] = ..., bare_keys: _Optional[_Union[BareKeys, _Mapping]] = ...) -> None: ...

class TaggedArguments(_message.Message):
    __slots__ = ("before_key", "after_key", "value_end", "after_value", "types", "other_types")
    class KeyTypes(_message.Message):
        __slots__ = ("key", "types")
        KEY_FIELD_NUMBER: _ClassVar[int]
        TYPES_FIELD_NUMBER: _ClassVar[int]
        key: str
        types: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, key: _Optional[str] = ..., types: _Optional[_Iterable[str]] = ...) -> None: ...
    BEFORE_KEY_FIELD_NUMBER: _ClassVar[int]
    AFTER_KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_END_FIELD_NUMBER: _ClassVar[int]
    AFTER_VALUE_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    OTHER_TYPES_FIELD_NUMBER: _ClassVar[int]
    before_key: Marker
    after_key: Marker
    value_end: Marker
    after_value: Marker
    types: _containers.RepeatedCompositeFieldContainer[TaggedArguments.KeyTypes]
    other_types: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, before_key: _Optional[_Union[Marker, _Mapping]] = ..., after_key: _Optional[_Union[Marker, _Mapping]] = ..., value_end: _Optional[_Union[Marker, _Mapping]] = ..., after_value: _Optional[_Union[Marker, _Mapping]] = ..., types: _Optional[_Iterable[_Union[TaggedArguments.KeyTypes, _Mapping]]] = ..., other_types: _Optional[_Iterable[str]] = ...) -> None: ...

class BareKeys(_message.Message):
    __slots__ = ("quote",)
    QUOTE_FIELD_NUMBER: _ClassVar[int]
    quote: Marker
    def __init__(self, quote: _Optional[_Union[Marker, _Mapping]] = ...) -> None: ...

class Marker(_message.Message):
    __slots__ = ("pieces",)
    class Piece(_message.Message):
        __slots__ = ("text", "control_token")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        CONTROL_TOKEN_FIELD_NUMBER: _ClassVar[int]
        text: str
        control_token: int
        def __init__(self, text: _Optional[str] = ..., control_token: _Optional[int] = ...) -> None: ...
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Marker.Piece]
    def __init__(self, pieces: _Optional[_Iterable[_Union[Marker.Piece, _Mapping]]] = ...) -> None: ...

class Regex(_message.Message):
    __slots__ = ("pattern", "field")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    field: str
    def __init__(self, pattern: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("options", "field")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    options: _containers.RepeatedScalarFieldContainer[str]
    field: str
    def __init__(self, options: _Optional[_Iterable[str]] = ..., field: _Optional[str] = ...) -> None: ...

class Ebnf(_message.Message):
    __slots__ = ("source", "field", "as_json_string", "closing_tag")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    AS_JSON_STRING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_TAG_FIELD_NUMBER: _ClassVar[int]
    source: str
    field: str
    as_json_string: bool
    closing_tag: str
    def __init__(self, source: _Optional[str] = ..., field: _Optional[str] = ..., as_json_string: _Optional[bool] = ..., closing_tag: _Optional[str] = ...) -> None: ...

class FreeText(_message.Message):
    __slots__ = ("text", "control_token", "then")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CONTROL_TOKEN_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    text: str
    control_token: int
    then: Constraint
    def __init__(self, text: _Optional[str] = ..., control_token: _Optional[int] = ..., then: _Optional[_Union[Constraint, _Mapping]] = ...) -> None: ...

class Thinking(_message.Message):
    __slots__ = ("start_ids", "end_ids", "leads", "separator", "then", "may_end")
    START_IDS_FIELD_NUMBER: _ClassVar[int]
    END_IDS_FIELD_NUMBER: _ClassVar[int]
    LEADS_FIELD_NUMBER: _ClassVar[int]
    SEPARATOR_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    MAY_END_FIELD_NUMBER: _ClassVar[int]
    start_ids: _containers.RepeatedScalarFieldContainer[int]
    end_ids: _containers.RepeatedScalarFieldContainer[int]
    leads: _containers.RepeatedScalarFieldContainer[str]
    separator: Constraint
    then: Constraint
    may_end: bool
    def __init__(self, start_ids: _Optional[_Iterable[int]] = ..., end_ids: _Optional[_Iterable[int]] = ..., leads: _Optional[_Iterable[str]] = ..., separator: _Optional[_Union[Constraint, _Mapping]] = ..., then: _Optional[_Union[Constraint, _Mapping]] = ..., may_end: _Optional[bool] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "vocabulary", "calls")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    vocabulary: Vocabulary
    calls: Calls
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., calls: _Optional[_Union[Calls, _Mapping]] = ...) -> None: ...

class PodMessage(_message.Message):
    __slots__ = ("welcome", "answers", "draining")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    answers: Answers
    draining: Draining
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., answers: _Optional[_Union[Answers, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("grammar_version", "vocabulary_digest", "slots")
    GRAMMAR_VERSION_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    grammar_version: str
    vocabulary_digest: str
    slots: int
    def __init__(self, grammar_version: _Optional[str] = ..., vocabulary_digest: _Optional[str] = ..., slots: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("grammar_version", "needs_vocabulary")
    GRAMMAR_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEEDS_VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    grammar_version: str
    needs_vocabulary: bool
    def __init__(self, grammar_version: _Optional[str] = ..., needs_vocabulary: _Optional[bool] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("spellings", "lengths", "eos_token_ids")
    SPELLINGS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    spellings: bytes
    lengths: _containers.RepeatedScalarFieldContainer[int]
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, spellings: _Optional[bytes] = ..., lengths: _Optional[_Iterable[int]] = ..., eos_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Calls(_message.Message):
    __slots__ = ("opens", "sessions", "token_counts", "draft_counts", "max_forced", "tokens", "drafts", "closed")
    OPENS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COUNTS_FIELD_NUMBER: _ClassVar[int]
    MAX_FORCED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    opens: _containers.RepeatedCompositeFieldContainer[Open]
    sessions: _containers.RepeatedScalarFieldContainer[int]
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    draft_counts: _containers.RepeatedScalarFieldContainer[int]
    max_forced: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    drafts: _containers.RepeatedScalarFieldContainer[int]
    closed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, opens: _Optional[_Iterable[_Union[Open, _Mapping]]] = ..., sessions: _Optional[_Iterable[int]] = ..., token_counts: _Optional[_Iterable[int]] = ..., draft_counts: _Optional[_Iterable[int]] = ..., max_forced: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., drafts: _Optional[_Iterable[int]] = ..., closed: _Optional[_Iterable[int]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("session", "spec", "request_id", "same_spec_as")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SAME_SPEC_AS_FIELD_NUMBER: _ClassVar[int]
    session: int
    spec: bytes
    request_id: str
    same_spec_as: int
    def __init__(self, session: _Optional[int] = ..., spec: _Optional[bytes] = ..., request_id: _Optional[str] = ..., same_spec_as: _Optional[int] = ...) -> None: ...

class Answers(_message.Message):
    __slots__ = ("sessions", "draft_counts", "drafts", "slots", "complete", "steered", "writes", "failures", "warnings")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COUNTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    STEERED_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedScalarFieldContainer[int]
    draft_counts: _containers.RepeatedScalarFieldContainer[int]
    drafts: _containers.RepeatedScalarFieldContainer[int]
    slots: _containers.RepeatedScalarFieldContainer[int]
    complete: _containers.RepeatedScalarFieldContainer[bool]
    steered: _containers.RepeatedScalarFieldContainer[bool]
    writes: _containers.RepeatedCompositeFieldContainer[SlotWrite]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    warnings: _containers.RepeatedCompositeFieldContainer[Warnings]
    def __init__(self, sessions: _Optional[_Iterable[int]] = ..., draft_counts: _Optional[_Iterable[int]] = ..., drafts: _Optional[_Iterable[int]] = ..., slots: _Optional[_Iterable[int]] = ..., complete: _Optional[_Iterable[bool]] = ..., steered: _Optional[_Iterable[bool]] = ..., writes: _Optional[_Iterable[_Union[SlotWrite, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., warnings: _Optional[_Iterable[_Union[Warnings, _Mapping]]] = ...) -> None: ...

class Warnings(_message.Message):
    __slots__ = ("position", "warnings")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    position: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, position: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class SlotWrite(_message.Message):
    __slots__ = ("position", "mask")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    position: int
    mask: bytes
    def __init__(self, position: _Optional[int] = ..., mask: _Optional[bytes] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("session", "kind", "field", "reason")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Failure.Kind]
        KIND_REFUSED: _ClassVar[Failure.Kind]
        KIND_UNAVAILABLE: _ClassVar[Failure.Kind]
    KIND_UNSPECIFIED: Failure.Kind
    KIND_REFUSED: Failure.Kind
    KIND_UNAVAILABLE: Failure.Kind
    SESSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    session: int
    kind: Failure.Kind
    field: str
    reason: str
    def __init__(self, session: _Optional[int] = ..., kind: _Optional[_Union[Failure.Kind, str]] = ..., field: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
