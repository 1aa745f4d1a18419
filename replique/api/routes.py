"""The routes as plain calls, for the HTTP app and for commands that have no server."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from replique.api.chat import ChatExchange
from replique.api.completions import CompletionsExchange
from replique.api.encoding import Json, built
from replique.api.errors import StatusError
from replique.api.exchange import Context, Exchange
from replique.api.generate import GenerateExchange
from replique.api.inference import InferenceExchange
from replique.api.limits import check_logprob_count, logprob_counter
from replique.api.messages import MessagesExchange, count_tokens
from replique.api.models import Models
from replique.api.pooling import (
    ClassifyExchange,
    EmbeddingsExchange,
    EncodeExchange,
    PoolingExchange,
    classify,
)
from replique.api.responses import ResponsesExchange
from replique.api.tokens import detokenize, tokenize
from replique.errors import RequestError
from replique.frontend import Delta, Frontend
from replique.frontend.generation import Generation

ROUTES: dict[str, Callable[[Context, Json], Exchange | Json]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionsExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/v1/messages/count_tokens": count_tokens,
    "/generate": GenerateExchange,
    "/classify": classify,
    "/v1/classify": ClassifyExchange,
    "/pooling": PoolingExchange,
    "/v1/embeddings": EmbeddingsExchange,
    "/encode": EncodeExchange,
    "/inference/v1/generate": InferenceExchange,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/v1/tokenize": tokenize,
    "/v1/detokenize": detokenize,
}


class Api:
    def __init__(
        self,
        frontend: Frontend,
        model_names: tuple[str, ...] = (),
        report_cached_tokens: bool = False,
        return_sampling_mask: bool = False,
    ) -> None:
        """With no `model_names`, a request may call the model anything."""
        self.frontend = frontend
        self.models = Models(frontend, model_names)
        self._reports = report_cached_tokens, return_sampling_mask

    async def call(self, route: str, body: Json) -> Any:
        """The whole reply to a request, whatever its `stream` says. Raises `RepliqueError`."""
        exchange = await asyncio.to_thread(self.prepare, route, body)
        if not isinstance(exchange, Exchange):
            return exchange
        async with self.generate(exchange) as generation:
            await generation.finish()
        return built(exchange.whole())

    def generate(
        self,
        exchange: Exchange,
        request_id: str | None = None,
        observe: Callable[[Delta], None] = lambda _: None,
    ) -> Generation:
        """`Frontend.generate`, held to the limit on the outputs' logprobs."""
        count_logprobs = logprob_counter(exchange.completions)

        def on_delta(delta: Delta) -> None:
            observe(delta)
            count_logprobs(delta)

        return self.frontend.generate(exchange.completions, request_id, on_delta)

    def prepare(self, route: str, body: Json) -> Exchange | Json:
        """Check and tokenise a request, which blocks. If nothing is to be generated, answer it."""
        if route not in ROUTES:
            raise StatusError(404, "not_found", f"There is no route {route!r:.100}.")
        if not isinstance(body, dict):
            raise RequestError("", "The body must be a JSON object.")
        adapter, body = None, dict(body)
        # /generate reads its own list, which has an adapter for each prompt.
        paths = body.get("lora_path")
        if not (route == "/generate" and isinstance(paths, list) and paths):
            adapter = body.pop("lora_path", None) or None
        # Taken out, or each route would search its own fields for one that it is a typo of.
        model, frontend = self.models.choose(body.pop("model", None), adapter)
        context = Context(frontend.for_one_request(), model, secrets.token_hex(12), *self._reports)
        prepared = ROUTES[route](context, body)
        if isinstance(prepared, Exchange):
            check_logprob_count(prepared.completions)
        return prepared
