"""Reward and embedding models: what one gives, and what a request asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

MAX_POOLED_VALUES = 2**23
"""In one prompt's result, and in one reply however far the gateway's own limit is raised."""

Task = Literal["embed", "classify", "token_embed", "token_classify"]
"""vLLM's names. The first two give a vector for a prompt, and the others one for each token."""
TASKS: tuple[Task, ...] = get_args(Task)
Method = Literal["last", "mean", "weightedmean"]
Activation = Literal["none", "normalize", "sigmoid", "softmax"]


@dataclass(frozen=True, slots=True)
class PoolingParams:
    task: Task
    use_activation: bool | None = None
    """None takes the model's default, as does the next."""
    dimensions: int | None = None
    """Keep only the first values of an embedding, before it is normalised."""

    @property
    def per_token(self) -> bool:
        return self.task in ("token_embed", "token_classify")


@dataclass(frozen=True, slots=True)
class Pooler:
    """How a model's output at each position becomes a prompt's result."""

    tasks: tuple[Task, ...]
    """The first is the default."""
    width: int
    activation: Activation
    use_activation: bool = True
    method: Method = "last"
    dimensions: int | None = None
    pad_token_id: int | None = None
    """As in transformers' classifiers, the last token is the last that is not this one."""
    step_tag_id: int | None = None
    """If set, only this token gets a vector where each would."""
    labels: tuple[str, ...] = ()
    wraps_text: bool = False
    """Whether a text goes through the chat template, as a user's message."""

    @property
    def classifies(self) -> bool:
        return self.tasks[0] in ("classify", "token_classify")

    def positions(self, params: PoolingParams, prompt_ids: Sequence[int]) -> Sequence[int]:
        """Those whose outputs go into the result, in ascending order."""
        every = range(len(prompt_ids))
        if params.per_token and self.step_tag_id is not None:
            return [at for at, token in enumerate(prompt_ids) if token == self.step_tag_id]
        if params.per_token or self.method != "last":
            return every
        return [next((at for at in reversed(every) if prompt_ids[at] != self.pad_token_id), 0)]

    def shape(self, params: PoolingParams, prompt_ids: Sequence[int]) -> tuple[int, ...]:
        width = self.result_width(params)
        return (len(self.positions(params, prompt_ids)), width) if params.per_token else (width,)

    def result_width(self, params: PoolingParams) -> int:
        return params.dimensions or self.dimensions or self.width
