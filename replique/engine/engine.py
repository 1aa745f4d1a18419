"""SGLang's offline `Engine`, with the server's bits."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from replique import __version__
from replique.engine.call import Call, Result
from replique.engine.keywords import read_keywords
from replique.engine.offline import OfflineModel
from replique.engine.prompts import chat_call, encode_call, generate_call
from replique.engine.scoring import Scores, score_call

TokenIds = Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
SamplingParams = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Engine(OfflineModel):
    """A model in this process. Its methods may be called from any threads and event loops at once.

    The keyword arguments are the flags of `replique serve`, or their aliases in vLLM and SGLang.
    A result is a dict of `text`, `output_ids` and `meta_info`; a batch gives a list of them.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        super().__init__(read_keywords({"model_path": model_path, **keywords}))

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: SamplingParams | None = None,
        input_ids: TokenIds | Sequence[TokenIds] | None = None,
        *,
        stream: bool = False,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """Complete a prompt or a batch. With `stream`, return an iterator of results so far.

        `options` are `return_logprob`, `logprob_start_len`, `top_logprobs_num`, `lora_path`,
        `return_text_in_logprobs`, `return_prompt_token_ids`, `rid`, `cache_salt` and `priority`.
        """
        options |= {"sampling_params": sampling_params, "input_ids": input_ids}
        return self._run(generate_call(self._open_model(), prompt, **options), stream, use_tqdm)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: SamplingParams | None = None,
        input_ids: TokenIds | Sequence[TokenIds] | None = None,
        *,
        stream: bool = False,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Any:
        """`generate` on the caller's event loop. Cancelling it aborts its requests."""
        options |= {"sampling_params": sampling_params, "input_ids": input_ids}
        call = await asyncio.to_thread(generate_call, self._open_model(), prompt, **options)
        return await self._run_async(call, stream, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | None = None,
        *,
        stream: bool = False,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """Reply to a conversation, or to each of a batch. A result may have `tool_calls`.

        `options` are the chat route's `tools`, `tool_choice`, `chat_template_kwargs` and their
        like, and `lora_path`, `return_logprob`, `top_logprobs_num` and `return_text_in_logprobs`.
        """
        call = chat_call(self._open_model(), messages, sampling_params, **options)
        return self._run(call, stream, use_tqdm)

    async def async_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | None = None,
        *,
        stream: bool = False,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Any:
        model = self._open_model()
        call = await asyncio.to_thread(chat_call, model, messages, sampling_params, **options)
        return await self._run_async(call, stream, use_tqdm)

    def score(
        self,
        query: str | TokenIds | Sequence[str | TokenIds],
        items: str | TokenIds | Sequence[str | TokenIds],
        label_token_ids: TokenIds | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        lora_path: str | None = None,
        use_tqdm: bool = True,
    ) -> Scores:
        """The logprob of each token of each item after its query, bit for bit as at generation.

        With `label_token_ids` it is SGLang's instead: for each item, the probability of each
        label as the token that follows the query and the item.
        """
        asked = query, items, label_token_ids, apply_softmax, item_first, lora_path
        scoring = score_call(self._open_model(), *asked)
        self._finish(scoring.call, use_tqdm)
        return scoring.scores()

    async def async_score(
        self,
        query: str | TokenIds | Sequence[str | TokenIds],
        items: str | TokenIds | Sequence[str | TokenIds],
        label_token_ids: TokenIds | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        lora_path: str | None = None,
        use_tqdm: bool = False,
    ) -> Scores:
        asked = query, items, label_token_ids, apply_softmax, item_first, lora_path
        scoring = await asyncio.to_thread(score_call, self._open_model(), *asked)
        await scoring.call.finish(use_tqdm)
        return scoring.scores()

    def encode(
        self,
        prompt: str | Conversation | Sequence[str | Conversation] | None = None,
        *,
        input_ids: TokenIds | Sequence[TokenIds] | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """An embedding model's vector or a reward model's raw scores, for a prompt or a batch.

        A result is a dict of `embedding` and `meta_info`. `options` are the fields of /encode, such
        as `dimensions` and `use_activation`.
        """
        call = encode_call(self._open_model(), prompt, input_ids=input_ids, **options)
        return self._run(call, False, use_tqdm)

    async def async_encode(
        self,
        prompt: str | Conversation | Sequence[str | Conversation] | None = None,
        *,
        input_ids: TokenIds | Sequence[TokenIds] | None = None,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Any:
        model = self._open_model()
        call = await asyncio.to_thread(encode_call, model, prompt, input_ids=input_ids, **options)
        return await self._run_async(call, False, use_tqdm)

    def get_server_info(self) -> dict[str, Any]:
        """The settings in effect, and under `stats` the worker's load and totals."""
        model = self._open_model()
        return asdict(model.config) | {
            "model_path": model.config.model,
            "max_model_len": model.info().max_model_len,
            "system_fingerprint": self.fingerprint,
            "version": __version__,
            "stats": asdict(model.worker.stats()),
        }

    def flush_cache(self) -> None:
        """Empty the prefix cache. That changes no result."""
        self._open_model().controller.reset_cache()

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """SGLang's `sleep`, for `weights`, `kv_cache` or both. It waits for running requests."""
        self._halt(lambda state: state.release(tags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self.wake_up(tags)

    def _run(self, call: Call, stream: bool, use_tqdm: bool) -> Any:
        if stream:
            return self._chunks(call)
        self._finish(call, use_tqdm)
        return call.results()

    async def _run_async(self, call: Call, stream: bool, use_tqdm: bool) -> Any:
        if stream:
            return self._async_chunks(call)
        await call.finish(use_tqdm)
        return call.results()

    # These two hold `self`, so that the Engine is not collected while its stream is read.
    def _chunks(self, call: Call) -> Generator[Result, None, None]:
        yield from self._loop.iterate(call.stream())

    async def _async_chunks(self, call: Call) -> AsyncGenerator[Result, None]:
        async with aclosing(call.stream()) as chunks:
            async for chunk in chunks:
                yield chunk
