"""SGLang's /generate."""

from collections.abc import Sequence

from replique.frontend import Delta
from replique.frontend.sglang import GenerateRequest
from replique.gateway.encoding import Json, event
from replique.gateway.routes.exchange import Context, Exchange, check_choice_count


class GenerateExchange(Exchange):
    def __init__(self, context: Context, body: Json) -> None:
        self._request = request = GenerateRequest.parse(body)
        field = "input_ids" if request.text is None else "text"
        check_choice_count(field, len(request.prompts))
        check_choice_count(field, sum(options.n for options in request.options()))
        self.streams = request.stream
        self.completions = request.prepare(context.frontend)
        self._finished: set[int] = set()

    def whole(self) -> Json | list[Json]:
        results = [self._request.result(completion) for completion in self.completions]
        return results if self._request.is_batch else results[0]

    def events(self, deltas: Sequence[Delta]) -> bytes:
        # Each event repeats all that came before, so one for each choice says everything.
        events = []
        for index in sorted({delta.choice for delta in deltas} - self._finished):
            result = self._request.result(self.completions[index])
            if self._request.is_batch:
                result["index"] = index
            if self.completions[index].finish_reason:
                self._finished.add(index)
            events.append(event(result))
        return b"".join(events)
