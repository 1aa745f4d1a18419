"""/tokenize and /detokenize, with vLLM's fields and SGLang's, which may be batches."""

from collections import Counter
from functools import cache
from itertools import chain
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from replique.api.chat import ChatRequest
from replique.api.encoding import Json
from replique.api.exchange import Context
from replique.core.validation import check_token_ids
from replique.errors import RequestError
from replique.frontend import Chat
from replique.frontend.fields import (
    Fields,
    Flag,
    Integer,
    Text,
    check_names,
    token_id_lists,
    wrap_string,
)
from replique.frontend.structured import ConstraintFields
from replique.text.escaping import keep_marks

MAX_BATCH = 32_768
MAX_DETOKENIZED_BYTES = 16 * 2**20

_UNSUPPORTED = {"chat_template": ChatRequest.unsupported["chat_template"]}
_Prompts = Annotated[
    list[Text], Field(max_length=MAX_BATCH, fail_fast=True), BeforeValidator(wrap_string)
]


class TokenizeRequest(ConstraintFields):
    """A constraint or a budget decides whether a chat's prompt closes its reasoning."""

    prompt: _Prompts | None = None
    add_special_tokens: Flag | None = None
    return_token_strs: Flag = False
    thinking_token_budget: Integer | None = None


class DetokenizeRequest(Fields):
    tokens: Annotated[list[list[int]], PlainValidator(token_id_lists)]
    skip_special_tokens: Flag = False


def tokenize(context: Context, body: Json) -> Json:
    check_names(body, TokenizeRequest.names() | Chat.names(), _UNSUPPORTED, "")
    request, frontend = TokenizeRequest.parse(body), context.frontend
    tokenizer, max_model_len = frontend.tokenizer, frontend.stream.info().max_model_len
    if (request.prompt is None) == (body.get("messages") is None):
        raise RequestError("prompt", "give either prompt or messages")
    if request.prompt is not None:
        encoder = frontend.encoder("prompt", request.add_special_tokens is not False)
        tokens = encoder.overlong(list(map(keep_marks, request.prompt)))
    else:
        answer, budget = request.answer(), request.thinking_token_budget
        prompt = frontend.render_chat(Chat.parse(body), answer, budget).prompt
        tokens = frontend.encoder("messages", bool(request.add_special_tokens)).overlong([prompt])

    is_batch = isinstance(body.get("prompt"), list)
    labels = None
    if request.return_token_strs:
        label = cache(tokenizer.label)
        labels = _shaped([list(map(label, each)) for each in tokens], is_batch)
    return {
        "count": _shaped(list(map(len, tokens)), is_batch),
        "max_model_len": max_model_len,
        "tokens": _shaped(tokens, is_batch),
        "token_strs": labels,
    }


def detokenize(context: Context, body: Json) -> Json:
    request, frontend = DetokenizeRequest.parse(body), context.frontend
    vocab_size, skip = frontend.stream.info().vocab_size, request.skip_special_tokens
    if len(request.tokens) > MAX_BATCH:
        raise RequestError("tokens", f"must have at most {MAX_BATCH} lists; split it")
    counts = Counter(chain.from_iterable(request.tokens))
    check_token_ids("tokens", counts, vocab_size)
    decode_token = frontend.tokenizer.decode_token_with_controls
    size = sum(len(decode_token(token)) * count for token, count in counts.items())
    if size > MAX_DETOKENIZED_BYTES:
        limit = MAX_DETOKENIZED_BYTES
        raise RequestError("tokens", f"come to {size} bytes of text; send at most {limit}")
    texts = [frontend.tokenizer.decode(each, skip_special_tokens=skip) for each in request.tokens]
    text = _shaped(texts, is_batch=request.tokens == body["tokens"])
    return {"prompt": text, "text": text}


def _shaped(values: list[Any], is_batch: bool) -> Any:
    return values if is_batch else values[0]
