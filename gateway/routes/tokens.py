"""/tokenize and /detokenize, with vLLM's fields and SGLang's."""

from replique.errors import RequestError
from replique.frontend import Chat
from replique.frontend.fields import Fields, Flag, Text, TokenIds
from replique.gateway.encoding import Json
from replique.gateway.routes.exchange import Context


class TokenizeRequest(Fields):
    prompt: Text | None = None
    add_special_tokens: Flag | None = None
    return_token_strs: Flag = False


class DetokenizeRequest(Fields):
    tokens: TokenIds
    skip_special_tokens: Flag = False


def tokenize(context: Context, body: Json) -> Json:
    request, frontend = TokenizeRequest.parse(body), context.frontend
    max_model_len = frontend.stream.info().max_model_len
    if (request.prompt is None) == (body.get("messages") is None):
        raise RequestError("prompt", "give either prompt or messages")
    if request.prompt is not None:
        special = request.add_special_tokens is not False
        tokens = frontend.tokenizer.encode(request.prompt, add_special_tokens=special)
    else:
        prompt, _ = frontend.render_chat(Chat.parse(body))
        special = bool(request.add_special_tokens)
        tokens = frontend.tokenizer.encode_escaped(prompt, add_special_tokens=special)
    labels = list(map(frontend.tokenizer.label, tokens)) if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": max_model_len,
        "tokens": tokens,
        "token_strs": labels,
    }


def detokenize(context: Context, body: Json) -> Json:
    request, frontend = DetokenizeRequest.parse(body), context.frontend
    size = frontend.stream.info().vocab_size
    stray = next((token for token in request.tokens if not 0 <= token < size), None)
    if stray is not None:
        raise RequestError(
            "tokens", f"token id {stray} is outside the vocabulary (0 to {size - 1})"
        )
    text = frontend.tokenizer.decode(
        request.tokens, skip_special_tokens=request.skip_special_tokens
    )
    return {"prompt": text, "text": text}
