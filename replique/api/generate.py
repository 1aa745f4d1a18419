"""SGLang's /generate."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap

from replique.api.encoding import Body, Deferred, Json
from replique.api.exchange import Context, Events, Exchange, check_choice_count, stream_events
from replique.api.limits import check_repeated, check_stop_characters, token_counter
from replique.api.prompt_logprobs import PromptLogprobsWriter
from replique.errors import RequestError
from replique.frontend import Completion, Delta
from replique.frontend.options import MAX_CHOICES
from replique.frontend.sglang import GenerateRequest

_FOR_EACH_PROMPT = ("return_logprob", "logprob_start_len", "top_logprobs_num", "lora_path")


class GenerateExchange(Exchange):
    def __init__(self, context: Context, body: Json) -> None:
        for name in _FOR_EACH_PROMPT:  # Before every entry is parsed. `Engine` has no such limit.
            if isinstance(values := body.get(name), list) and len(values) > MAX_CHOICES:
                raise RequestError(name, f"must have at most {MAX_CHOICES} entries")
        self._request = request = GenerateRequest.parse(body)
        field = "input_ids" if request.text is None else "text"
        check_choice_count(field, len(request.prompts))
        options = request.options()
        check_choice_count(field, sum(each.n for each in options))
        check_stop_characters("sampling_params", (each.stop for each in options))
        self.streams = request.stream
        self.completions = request.prepare(context.frontend, token_counter(field, request.prompts))
        if request.return_prompt_token_ids:
            prompts = (each.prompt_ids for each in self.completions)
            check_repeated("return_prompt_token_ids", ((prompt, 1) for prompt in prompts))
        self._result = partial(request.result, writer=PromptLogprobsWriter(context.frontend))
        self._finished: set[int] = set()

    def whole(self) -> Json | list[Deferred]:
        if not self._request.is_batch:
            return self._result(self.completions[0])
        return [partial(self._result, completion) for completion in self.completions]

    def events(self, deltas: Sequence[Delta]) -> Events:
        # Each event repeats all that came before, so one for each choice says everything.
        changed = sorted({delta.choice for delta in deltas} - self._finished)
        outputs = {index: self.completions[index].snapshot() for index in changed}
        self._finished.update(index for index in changed if outputs[index].finish_reason)
        scores = sum(
            each.prompt_logprob_count + each.output_logprob_count for each in outputs.values()
        )
        return Events(partial(self._results, outputs, scores), scores)

    def _results(self, outputs: Mapping[int, Completion], scores: int) -> Body:
        return stream_events(starmap(self._chunk, outputs.items()), scores)

    def _chunk(self, index: int, output: Completion) -> Json:
        result = self._result(output)
        return result | {"index": index} if self._request.is_batch else result
