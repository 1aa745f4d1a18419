"""Prompts or a chat in, completions out, over any token stream."""

import hashlib
import json
import secrets
from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import tokenizers

from replique.core.adapters import PATH, UnknownAdapterError
from replique.core.request import TokenStream
from replique.core.shared import shared_ids
from replique.core.validation import check_model_kind
from replique.errors import ContextLengthError, Message, RequestError, Setting
from replique.frontend.builder import CompletionBuilder
from replique.frontend.chat import Chat, ChatRenderer, RenderedChat
from replique.frontend.completion import Completion, Delta
from replique.frontend.config import FrontendConfig
from replique.frontend.generation import Generation
from replique.frontend.options import LogprobOptions, Options
from replique.frontend.sampling import (
    model_defaults,
    overridden_defaults,
    random_seed,
    sampling_params,
    suppressed_tokens,
    with_processed_logprobs,
    with_suppressed,
)
from replique.frontend.text_limits import LimitedEncoder
from replique.frontend.truncation import drop_oldest_turns, room_for_turns, truncate_tokens
from replique.runtime.hub import read_json
from replique.text.escaping import keep_marks
from replique.text.replies.grammar import Answer, ReplyGrammar
from replique.text.replies.registry import choose_format
from replique.text.template import ChatTemplate
from replique.text.tokenizer import Tokenizer
from replique.text.words import Tally

TEXT_VERSION = 2
"""Raised whenever this package or `replique.text` gives some request another prompt or grammar."""

Prompt = str | Sequence[int]

_NO_LOGPROBS = LogprobOptions()
_FAMILIES_WITH_PARTS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "gpt_oss",
    "qwen3_5",
    "qwen3_5_moe",
    "smollm3",
)
"""Their reasoning is always told apart. For the others, clients expect it in the text."""


class Frontend:
    """`prepare` and `prepare_chat` block while they tokenise, and may run on any thread."""

    def __init__(
        self,
        folder: Path,
        stream: TokenStream,
        config: FrontendConfig | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        draw_seed: Callable[[], int] = random_seed,
    ) -> None:
        """`tokenizer` replaces the folder's, and brings its own chat template.

        `draw_seed` seeds the requests that need it.
        """
        config = config or FrontendConfig()
        self.stream = stream
        self.adapter = ""
        """The LoRA adapter of the requests that it prepares."""
        self.tokenizer = Tokenizer(folder) if tokenizer is None else tokenizer
        self.logprobs_mode = config.logprobs_mode
        self._processed = config.logprobs_mode == "processed_logprobs"
        self._draw_seed = draw_seed
        self._tally: Tally | None = None
        self._defaults = model_defaults(folder) if config.sampling_defaults else {}
        self._defaults |= overridden_defaults(config.override_generation_config or {})
        self._suppressed = suppressed_tokens(folder)
        template = ChatTemplate.from_folder(
            self.tokenizer.folder, self.tokenizer.special_tokens, config.chat_template
        )
        self._renderer, reply = None, None
        if template is not None:
            parsers = config.tool_call_parser, config.reasoning_parser
            reply_format = choose_format(template, self.tokenizer, *parsers)
            separates = config.reasoning_parser is not None or _always_has_parts(folder)
            self._renderer = ChatRenderer(
                self.tokenizer,
                template,
                reply_format,
                config.template_date,
                separates,
                config.default_chat_template_kwargs or {},
            )
            reasoning = reply_format.reasoning
            reply = reply_format.name, reasoning and (reasoning.texts, separates)
        self._digest = _digest(
            TEXT_VERSION,
            tokenizers.__version__,
            self.tokenizer.digest,
            template and template.sources,
            template and template.special_tokens,
            str(config.template_date),
            reply,
            self._defaults,
            *filter(None, [config.default_chat_template_kwargs, self._processed, self._suppressed]),
        )

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The options that a request gets unless it gives its own."""
        return dict(self._defaults)

    def with_adapter(self, name: Any, field: str = PATH) -> Self:
        """The same frontend, for requests with a loaded adapter. None or "" changes nothing."""
        if name is not None and not isinstance(name, str):
            raise RequestError(field, "must be the name of a loaded adapter")
        if not name:
            return self
        if self.adapter not in ("", name):
            raise RequestError(field, "names another adapter than model does; give one")
        if not (info := self.stream.info()).control.adapter(name):
            if not info.max_lora_rank:
                reason = Message("needs a model that was started with ", Setting("--enable-lora"))
                raise RequestError(field, reason)
            raise UnknownAdapterError.of(field, name)
        chosen = copy(self)
        chosen.adapter = name
        return chosen

    def fingerprint(self, worker_fingerprint: str | None = None) -> str:
        """The `system_fingerprint` of replies from that worker, or from the current ones."""
        if worker_fingerprint is None:
            worker_fingerprint = self.stream.info().fingerprint_for(self.adapter)
        return _system_fingerprint(self._digest, worker_fingerprint)

    def prepare(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        logprob_options: LogprobOptions = _NO_LOGPROBS,
        field: str = "prompt",
        count_tokens: Callable[[int], None] = lambda _: None,
    ) -> list[Completion]:
        """`options.n` completions of each prompt in turn. `field` names the prompts in errors.

        `count_tokens` is given each text's length in tokens, and may refuse the rest.
        """
        if options.thinking_token_budget not in (None, -1):
            path = options.field_path("thinking_token_budget")
            raise RequestError(path, "needs a chat, whose template shows where reasoning begins")
        encoded = {}
        for index, prompt in enumerate(prompts):
            name = f"{field}[{index}]" if len(prompts) > 1 else field
            if isinstance(prompt, str):
                add_special_tokens = options.add_special_tokens is not False
                token_ids = self._encode(keep_marks(prompt), options, name, add_special_tokens)
                count_tokens(len(token_ids))
                encoded[name] = shared_ids(self._truncate(token_ids, options, add_special_tokens))
            else:
                encoded[name] = self._truncate(prompt, options, has_added=False)
        grammar = options.plain_grammar(options.path)
        return self._builder(options, logprob_options, grammar, []).build(encoded)

    def prepare_chat(
        self,
        chat: Chat,
        options: Options,
        logprob_options: LogprobOptions = _NO_LOGPROBS,
        field: str = "messages",
    ) -> list[Completion]:
        """`options.n` replies to a conversation."""
        check_model_kind(self.stream.info(), pools=options.pooling is not None)
        if options.resume_token_ids:
            path = options.field_path("resume_token_ids")
            raise RequestError(path, "is not for a chat; send the chat's token ids as a prompt")
        token_ids, (_, grammar, warnings) = self._encode_chat(chat, options, field)
        encoded = {field: self._truncate(token_ids, options, bool(options.add_special_tokens))}
        return self._builder(options, logprob_options, grammar, warnings).build(encoded)

    def fit_chat(self, chat: Chat, options: Options, field: str) -> tuple[Chat, Options]:
        """Drop the oldest turns until the rest fits. If that is not enough, cut tokens too."""
        context = self.stream.info().max_model_len
        room = room_for_turns(context, options.max_tokens, options.truncate_prompt_tokens)
        untruncated = options.model_copy(update={"truncate_prompt_tokens": None})

        def length(shortened: Chat) -> int:
            try:
                return len(self._encode_chat(shortened, untruncated, field)[0])
            except ContextLengthError:
                return 2 * max(context, room)

        cutting = options.model_copy(update={"truncate_prompt_tokens": room})
        return drop_oldest_turns(chat, length, room), cutting

    def render_chat(
        self,
        chat: Chat,
        answer: Answer | None = None,
        budget: int | None = None,
        field: str = "messages",
        finish_within_limit: bool = False,
    ) -> RenderedChat:
        if self._renderer is None:
            reason = "this model has no chat template; send a prompt, or set "
            raise RequestError(field, Message(reason, Setting("--chat-template")))
        return self._renderer.render(chat, answer, budget, field, finish_within_limit)

    def generate(
        self,
        completions: Sequence[Completion],
        request_id: str | None = None,
        observe: Callable[[Delta], None] | None = None,
        stream: TokenStream | None = None,
    ) -> Generation:
        """Run the completions within `async with`. `observe` sees each delta as it arrives."""
        request_id = request_id or secrets.token_hex(12)
        return Generation(stream or self.stream, completions, request_id, self.fingerprint, observe)

    def encoder(self, field: str, add_special_tokens: bool) -> LimitedEncoder:
        context = self.stream.info().max_model_len
        return LimitedEncoder(self.tokenizer, context, self._tally, field, add_special_tokens)

    def for_one_request(self) -> Self:
        """The same frontend, for a request whose texts are limited together."""
        limited = copy(self)
        limited._tally = Tally()
        return limited

    def _encode_chat(
        self, chat: Chat, options: Options, field: str
    ) -> tuple[list[int], RenderedChat]:
        answer, budget = options.answer(options.path), options.thinking_token_budget
        rendered = self.render_chat(chat, answer, budget, field, options.finish_within_limit)
        if options.pooling:  # No reply follows, so none is begun or constrained.
            prompt = rendered.prompt.removesuffix(rendered.grammar.prefill)
            rendered = rendered._replace(prompt=prompt, grammar=ReplyGrammar.plain(None))
        special = bool(options.add_special_tokens)
        return self._encode(rendered.prompt, options, field, special), rendered

    def _encode(self, text: str, options: Options, field: str, special: bool) -> list[int]:
        encoder = self.encoder(field, special)
        return encoder.to_truncate(text) if options.truncate_prompt_tokens else encoder.prompt(text)

    def _truncate(
        self, token_ids: Sequence[int], options: Options, has_added: bool
    ) -> Sequence[int]:
        added = self.tokenizer.added_counts if has_added else (0, 0)
        return truncate_tokens(token_ids, options, self.stream.info().max_model_len, added)

    def _builder(
        self,
        options: Options,
        logprob_options: LogprobOptions,
        grammar: ReplyGrammar,
        warnings: list[str],
    ) -> CompletionBuilder:
        model = self.stream.info()
        model.control.check_accepting()
        sampling, seed = sampling_params(options, logprob_options, self._defaults, self._draw_seed)
        if self._suppressed:
            sampling = with_suppressed(sampling, self._suppressed, model)
        if self._processed:
            sampling = with_processed_logprobs(sampling)
        return CompletionBuilder(
            self.tokenizer, model, options, sampling, seed, grammar, warnings, self.adapter
        )


def _always_has_parts(folder: Path) -> bool:
    model_type = str(read_json(folder / "config.json").get("model_type"))
    return model_type.removesuffix("_text") in _FAMILIES_WITH_PARTS


@lru_cache(64)
def _system_fingerprint(frontend: str, worker: str) -> str:
    return "fp_" + _digest(frontend, worker)[:20]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
