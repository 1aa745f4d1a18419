"""Turns tokenised prompts and one set of options into completions that are ready to run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from replique.core.constraints import GrammarSpec, Thinking
from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.core.shared import SharedList, id_bytes, once, shared_ids
from replique.core.validation import output_limit, validate
from replique.errors import RequestError
from replique.frontend.completion import Completion, part_id, with_caller_field
from replique.frontend.options import Options
from replique.frontend.reader import OutputReader
from replique.frontend.sampling import stages_with_optional_calls
from replique.text.replies.grammar import ReplyGrammar
from replique.text.tokenizer import Tokenizer

MAX_RESUMED_TOKENS = 2**20


class CompletionBuilder:
    """Holds what all prompts of a request share: sampling parameters and the constraint."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: WorkerInfo,
        options: Options,
        sampling: SamplingParams,
        seed: int | None,
        grammar: ReplyGrammar,
        warnings: list[str],
        adapter: str,
    ) -> None:
        self._tokenizer = tokenizer
        self._model = model
        self._options = options
        self._grammar = grammar
        self._warnings = warnings
        self._sampling = sampling
        self._seed = seed
        self._adapter = adapter
        self._constraint = grammar.constraint
        self._free_text = grammar.allows_free_text
        has_reasoning = isinstance(self._constraint, Thinking) and grammar.reasoning != "inline"
        if options.finish_within_limit and self._free_text and not has_reasoning:
            raise RequestError(
                options.field_path("finish_within_limit"),
                "needs a JSON Schema or a forced tool call, or reasoning that is told apart",
            )

    def build(self, prompts: Mapping[str, Sequence[int]]) -> list[Completion]:
        """`n` completions of each prompt in turn. A prompt's key names it in errors."""
        n = self._options.n
        self._check_resumed(len(prompts) * n)
        drafts = iter(self._drafts(len(prompts) * n))
        # A repeated prompt continues the choice numbers, or it would get the same samples again.
        choices: Counter[bytes] = Counter()
        completions = []
        for field, prompt_ids in prompts.items():
            request = self._request(prompt_ids, field)
            stages = [request]
            if request.grammar and self._free_text:
                stages = stages_with_optional_calls(request, self._model)
            key = id_bytes(request.prompt_ids)
            for choice in range(choices[key], choices[key] + n):
                completions.append(self._completion(stages, choice, next(drafts), field))
            choices[key] += n
        return completions

    def _request(self, prompt_ids: Sequence[int], field: str) -> GenerationRequest:
        options, sampling, context = self._options, self._sampling, self._model.max_model_len
        default = options.default_max_tokens
        if sampling.max_tokens is None and default and len(prompt_ids) + default <= context:
            sampling = replace(sampling, max_tokens=default)

        request = unconstrained = GenerationRequest(
            "",
            shared_ids(prompt_ids),
            sampling,
            resume_ids=options.resume_token_ids or (),
            cache_salt=options.cache_salt,
            priority=options.priority,
            pooling=options.pooling,
            adapter=self._adapter,
        )
        if self._constraint is not None:
            limit = output_limit(request, context) if options.finish_within_limit else None
            budget = options.thinking_token_budget
            if budget == -1 or not isinstance(self._constraint, Thinking):
                budget = None
            request = replace(request, grammar=GrammarSpec(self._constraint, limit, budget))
        try:
            # Workers refuse min_tokens beside a grammar, but with optional calls it is emulated.
            is_emulated = self._free_text and not options.finish_within_limit
            validate(unconstrained if is_emulated else request, self._model)
        except RequestError as error:
            raise with_caller_field(error, options, field) from None
        return request

    def _completion(
        self, stages: list[GenerationRequest], choice: int, draft: Sequence[int], field: str
    ) -> Completion:
        if choice or draft:
            stages = [
                replace(stage, sampling=replace(stage.sampling, choice=choice), draft_ids=draft)
                for stage in stages
            ]
        call_id = partial(part_id, stages[0].sampling, stages[0].prompt_ids, "call")
        reader = OutputReader(self._tokenizer, self._options, self._grammar, call_id)
        return Completion(stages, reader, self._options, self._seed, field, self._warnings)

    def _check_resumed(self, completions: int) -> None:
        if not (resumed := self._options.resume_token_ids):
            return
        field = self._options.field_path("resume_token_ids")
        if self._sampling.prompt_logprobs is not None:
            raise RequestError(field, "cannot be combined with logprobs of the prompt")
        if len(resumed) * completions > MAX_RESUMED_TOKENS:
            raise RequestError(
                field, f"may have {MAX_RESUMED_TOKENS} tokens in all choices together"
            )

    def _drafts(self, completions: int) -> Sequence[Sequence[int]]:
        drafts = self._options.draft_token_ids or [[]]
        if len(drafts) not in (1, completions):
            raise RequestError(
                self._options.field_path("draft_token_ids"),
                f"has {len(drafts)} lists for {completions} choices; give one, or one for each",
            )
        drafts = [once(_usable_part, draft, self._model.max_model_len) for draft in drafts]
        return drafts * completions if len(drafts) == 1 else drafts


def _usable_part(draft: list[int], context: int) -> list[int]:
    return SharedList(draft[:context])
