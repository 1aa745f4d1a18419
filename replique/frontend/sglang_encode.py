"""SGLang's shapes for a reward or embedding model, which /encode and `Engine.encode` share."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from replique.core.pooling import Pooler
from replique.errors import RequestError
from replique.frontend.completion import Completion
from replique.frontend.fields import Text, wrap_string
from replique.frontend.frontend import Frontend
from replique.frontend.pooling import (
    Input,
    PoolingOptions,
    pooled_values,
    pooler_of,
    read_inputs,
    whole_prompt_task,
)
from replique.frontend.sglang import MAX_RID_LENGTH

_Rids = Annotated[
    list[Annotated[Text, Field(max_length=MAX_RID_LENGTH)]],
    Field(fail_fast=True),
    BeforeValidator(wrap_string),
]


class EncodeRequest(PoolingOptions):
    """Higher `priority` goes first, and a classifier's scores are raw unless asked otherwise."""

    text: Any = None
    input_ids: Any = None
    rid: _Rids = Field(default_factory=lambda: [""])
    encoding_format: Literal["float"] = "float"

    def inputs(self, text_field: str = "text") -> tuple[dict[str, Input], bool]:
        """By their names in errors, and whether they are a batch."""
        if (self.text is None) == (self.input_ids is None):
            raise RequestError(text_field, f"give either {text_field} or input_ids")
        field = "input_ids" if self.text is None else text_field
        inputs = read_inputs(self.input_ids if self.text is None else self.text, field)
        return inputs, field not in inputs

    def prepare_all(
        self,
        frontend: Frontend,
        inputs: Mapping[str, Input],
        count_tokens: Callable[[int], None] = lambda _: None,
    ) -> list[Completion]:
        if len(self.rid) not in (1, len(inputs)):
            raise RequestError("rid", f"has {len(self.rid)} entries for {len(inputs)} prompts")
        pooler = pooler_of(frontend)
        params = self.params(whole_prompt_task(pooler) or pooler.tasks[0], raw_scores=True)
        options = self.model_copy(update={"priority": -self.priority})
        completions = options.prepare(frontend, inputs, params, count_tokens)
        for index, completion in enumerate(completions):
            completion.rid = self.rid[index % len(self.rid)]
        return completions


def encode_result(
    pooler: Pooler, completion: Completion, to_list: Callable[[Any], Any] = np.ndarray.tolist
) -> dict[str, Any]:
    meta_info: dict[str, Any] = {
        "id": completion.rid or completion.request_id,
        "finish_reason": {"type": "length", "length": 0},
        "prompt_tokens": len(completion.prompt_ids),
        "cached_tokens": completion.cached_tokens,
        "system_fingerprint": completion.fingerprint,
    }
    if completion.warnings:
        meta_info["warnings"] = completion.warnings[:]
    return {"embedding": to_list(pooled_values(pooler, completion)), "meta_info": meta_info}
