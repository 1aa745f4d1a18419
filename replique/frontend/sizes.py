"""The size of a request to a worker. It is limited, since each choice sends its own copy."""

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    Ebnf,
    Either,
    FreeText,
    JsonSchema,
    Regex,
    Repeat,
)
from replique.core.request import GenerationRequest


def request_size(request: GenerationRequest) -> int:
    """The token ids in a request. Its constraint is counted apart, once for all choices."""
    sampling = request.sampling
    parts = (request.prompt_ids, request.draft_ids, sampling.logit_bias, sampling.stop_token_ids)
    return sum(map(len, parts))


def constraint_size(constraint: Constraint | None) -> int:
    """The characters in a constraint."""
    match constraint:
        case JsonSchema(source=text) | Regex(pattern=text) | Ebnf(source=text):
            return len(text)
        case Choice(options=options):
            return len(options) + sum(map(len, options))
        case Concat(parts=parts) | Either(options=parts):
            return sum(map(constraint_size, parts))
        case Repeat(part=part) | FreeText(then=part):
            return constraint_size(part)
        case _:
            return 0
