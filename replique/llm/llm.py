"""vLLM's `LLM` class, with the server's bits."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from replique.core.control import KV_CACHE
from replique.core.pooling import Task
from replique.engine.call import Call
from replique.engine.keywords import naming_keywords, read_keywords
from replique.engine.no_tokenizer import NO_TOKENIZER
from replique.engine.offline import OfflineModel
from replique.errors import RequestError
from replique.frontend.pooling import pooled_values, pooler_of
from replique.llm import pooling
from replique.llm.inputs import PromptType
from replique.llm.lora import RequestedAdapters
from replique.llm.outputs import PreparedRequest, RequestOutput
from replique.llm.pooling import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingCall,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
)
from replique.llm.requests import CallOptions, prepare_chats, prepare_prompts
from replique.llm.sampling_params import SamplingParams
from replique.runtime.hub import read_json

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Priority = int | Sequence[int] | None
UseTqdm = bool | Callable[..., Any]

_MISSING = {
    name: way_out
    for names, way_out in (
        ("beam_search", "sample with n"),
        ("enqueue enqueue_chat wait_for_completion", "call generate or chat, from any threads"),
        ("score", "join each pair into one text, and call classify"),
        (
            "init_weight_transfer_engine update_weights "
            "shutdown_weight_transfer_engine start_weight_update start_draft_weight_update "
            "finish_weight_update update_weight_version get_weight_version",
            "call update_weights_from_tensor or update_weights_from_disk, and read fingerprint",
        ),
        ("collective_rpc apply_model get_model_inspection", "the model is not a torch module"),
        ("start_profile stop_profile get_metrics", "`replique serve` has metrics"),
    )
    for name in names.split()
}
"""vLLM's other methods."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The part of vLLM's that scripts read."""

    model: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


class LLM(OfflineModel):
    """A model in this process. Its methods may be called from any threads at once.

    The keyword arguments are the flags of `replique serve`, under vLLM's names. As in vLLM, `seed`
    is 0 by default, so a script that makes its calls in one order repeats itself.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        settings = read_keywords({"model": model, **keywords}, "LLM")
        if settings.random_seed is None and "seed" not in keywords:
            settings.random_seed = 0
        super().__init__(settings)
        info = self._model.info()
        self.model_config = ModelConfig(settings.model, info.max_model_len, info.vocab_size)
        self.llm_engine = SimpleNamespace(model_config=self.model_config)
        self._default_max_tokens = None
        if settings.sampling_defaults == "model":
            stored = read_json(self._model.folder / "generation_config.json")
            self._default_max_tokens = stored.get("max_new_tokens")
        self._request_ids = itertools.count()
        self._adapters = RequestedAdapters(self._model.controller.change)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Any = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in their order. `prompt_token_ids` is vLLM's older form."""
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("prompts", "give either prompts or prompt_token_ids")
        given = prompt_token_ids if prompts is None else prompts
        call = self._call_options(sampling_params, priority, lora_request, tokenization_kwargs)
        with naming_keywords(), self._adapters.for_call() as choose:
            return self._run(prepare_prompts(self._open_model(), given, call, choose), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        priority: Priority = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Any = None,
    ) -> list[RequestOutput]:
        """One output for each conversation. Its text holds any reasoning and tool calls."""
        call = self._call_options(sampling_params, priority, lora_request, tokenization_kwargs)
        settings = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        model = self._open_model()
        with naming_keywords(), self._adapters.for_call() as choose:
            requests = prepare_chats(model, messages, call, chat_template, settings, choose)
            return self._run(requests, use_tqdm)

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: Pooling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        pooling_task: Task | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Each prompt's result for a task, by default the model's own, in `outputs.data`."""
        options = pooling_params, lora_request, tokenization_kwargs, cache_salt
        return self._pool(PoolingCall(prompts, pooling_task, *options), pooling.ANY_SHAPE, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's vector, in `outputs.embedding`."""
        options = pooling_params, lora_request, tokenization_kwargs, cache_salt
        return self._pool(PoolingCall(prompts, "embed", *options), pooling.EMBEDDING, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Each prompt's score for each label, in `outputs.probs`."""
        options = pooling_params, lora_request, tokenization_kwargs, cache_salt
        return self._pool(
            PoolingCall(prompts, "classify", *options), pooling.CLASSIFICATION, use_tqdm
        )

    def reward(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The scores at each token or step, in `outputs.data`."""
        options = pooling_params, lora_request, tokenization_kwargs, cache_salt
        return self._pool(
            PoolingCall(prompts, "token_classify", *options), pooling.ANY_SHAPE, use_tqdm
        )

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for this model. Changing it changes no prompt."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: those of generation_config.json."""
        params = SamplingParams(**self._model.frontend.sampling_defaults)
        params.max_tokens = self._default_max_tokens or params.max_tokens
        return params

    def get_world_size(self, include_dp: bool = True) -> int:
        return self._model.config.tp_size

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empty it, which changes no result. Running requests are computed again."""
        self._open_model().controller.reset_cache()
        return True

    def release_kv_cache_memory(self) -> None:
        self._halt(lambda state: state.release([KV_CACHE]))

    def reset_mm_cache(self) -> None:
        """Do nothing, since there is no such cache."""

    reset_encoder_cache = reset_mm_cache

    def __repr__(self) -> str:
        return f"LLM(model={self.model_config.model!r})"

    if not TYPE_CHECKING:  # It would make every misspelt attribute pass a type check.

        def __getattr__(self, name: str) -> NoReturn:
            if name in _MISSING:
                raise AttributeError(f"LLM.{name} is not supported; {_MISSING[name]}.")
            raise AttributeError(f"'LLM' object has no attribute {name!r}", name=name, obj=self)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not self._model.has_tokenizer:
            raise RequestError("", f"get_tokenizer {NO_TOKENIZER}.")
        folder = self._model.tokenizer_source.folder
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _call_options(self, sampling_params: Params, *others: Any) -> CallOptions:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        return CallOptions(sampling_params, *others)

    def _pool(self, call: PoolingCall, shape: pooling.Shape, use_tqdm: UseTqdm) -> list[Any]:
        model = self._open_model()
        with naming_keywords(), self._adapters.for_call() as choose:
            completions, pooler = call.prepare(model, choose), pooler_of(model.frontend)
            self._finish(Call(model, completions), bool(use_tqdm))
        request_output, outputs = shape
        return [
            request_output(
                str(next(self._request_ids)),
                outputs(pooled_values(pooler, each)),
                list(each.prompt_ids),
                each.cached_tokens,
                system_fingerprint=each.fingerprint,
            )
            for each in completions
        ]

    def _run(self, requests: list[PreparedRequest], use_tqdm: UseTqdm) -> list[RequestOutput]:
        completions = [completion for request in requests for completion in request.completions]
        frontend = requests[0].frontend if requests else None
        self._finish(Call(self._model, completions, frontend=frontend), bool(use_tqdm))
        tokenizer = self._model.frontend.tokenizer
        return [request.output(str(next(self._request_ids)), tokenizer) for request in requests]
