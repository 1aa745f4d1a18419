"""vLLM's parameters and outputs for reward and embedding models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from replique.core.pooling import Task
from replique.engine.model import LocalModel
from replique.errors import RequestError
from replique.frontend import Completion
from replique.frontend.pooling import PoolingOptions, pooler_of
from replique.llm.inputs import TokenizationKwargs, read_prompts
from replique.llm.lora import ChooseAdapter
from replique.llm.requests import for_each

if TYPE_CHECKING:
    from torch import Tensor

Values = NDArray[np.float32]
_Output = TypeVar("_Output")


@dataclass(kw_only=True)
class PoolingParams:
    use_activation: bool | None = None
    """None takes the model's default, as do the others."""
    dimensions: int | None = None
    task: Task | None = None
    skip_reading_prefix_cache: bool | None = None
    """It has no effect, since the cache changes no result."""

    def clone(self) -> Self:
        return replace(self)


@dataclass(eq=False)
class PoolingOutput:
    data: "Tensor"
    """fp32: a vector, or one for each token."""

    @classmethod
    def of(cls, values: Values) -> Self:
        import torch

        return cls(torch.tensor(values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.equal(other.data)

    __hash__ = None  # type: ignore[assignment]


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @classmethod
    def of(cls, values: Values) -> Self:
        return cls(values.tolist())

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @classmethod
    def of(cls, values: Values) -> Self:
        return cls(values.tolist())

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = field(compare=False)
    finished: bool = True
    system_fingerprint: str = ""
    """Ours."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


@dataclass(frozen=True, slots=True)
class PoolingCall:
    """The arguments that `encode`, `embed`, `classify` and `reward` share."""

    prompts: Any
    task: Task | None
    pooling_params: Any
    lora_request: Any
    tokenization_kwargs: Mapping[str, Any] | None
    cache_salt: str | None

    def prepare(self, model: LocalModel, choose: ChooseAdapter) -> list[Completion]:
        pooler, prompts = pooler_of(model.frontend), read_prompts(self.prompts)
        loras = for_each("lora_request", self.lora_request, len(prompts))
        kwargs = TokenizationKwargs.parse(self.tokenization_kwargs or {}, "tokenization_kwargs")
        all_params = for_each("pooling_params", self.pooling_params, len(prompts))
        completions = []
        for (name, prompt), given, lora in zip(prompts.items(), all_params, loras, strict=True):
            params = self._checked(given)
            fields = {"use_activation": params.use_activation, "dimensions": params.dimensions}
            salt = prompt.cache_salt or self.cache_salt
            options = PoolingOptions.parse({**fields, **kwargs.as_options(), "cache_salt": salt})
            task = self.task or params.task or pooler.tasks[0]
            completions += options.prepare(
                choose(model.frontend, lora), {name: prompt.content}, options.params(task)
            )
        return completions

    def _checked(self, given: Any) -> PoolingParams:
        if given is None:
            return PoolingParams()
        if not isinstance(given, PoolingParams):
            raise RequestError("pooling_params", "must be a PoolingParams, or one for each prompt")
        if self.task and given.task not in (None, self.task):
            raise RequestError("pooling_params.task", f"is {given.task} in a call for {self.task}")
        return given


Shape = tuple[Callable[..., Any], Callable[[Values], Any]]
"""The class of a request's output, and what makes its `outputs`."""
ANY_SHAPE: Shape = PoolingRequestOutput, PoolingOutput.of
EMBEDDING: Shape = EmbeddingRequestOutput, EmbeddingOutput.of
CLASSIFICATION: Shape = ClassificationRequestOutput, ClassificationOutput.of
