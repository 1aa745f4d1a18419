"""The compile failure: a forced tool call whose eager automaton has 15,831 states."""

import instructor
import openai
import pytest
from pydantic import BaseModel, Field

from replique.core.vocabulary import Vocabulary
from replique.runtime.hub import resolve_model

MESSAGES = [{"role": "user", "content": "请列出法律文件的分类，并给出风险等级。"}]


class ClassificationItem(BaseModel):
    name: str = Field(max_length=20, title="分类名")
    risk_level: int = Field(ge=0, lt=8, title="风险等级")


class ClassificationList(BaseModel):
    classification_list: list[ClassificationItem] = Field(min_length=100, title="分类名的列表")


@pytest.mark.timeout(1800)
def test_instructor_gets_a_valid_array_of_100(mesh):
    # The bracket shares a token with what stands before it, so every such token is favoured.
    tokens = Vocabulary.from_folder(resolve_model(mesh.model, weights=False)).tokens
    closing = {str(index): 100 for index, token in enumerate(tokens) if b"]" in token}
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-", max_retries=0, timeout=1800) as sdk:
        reply = instructor.from_openai(sdk).chat.completions.create(
            model=mesh.model,
            messages=MESSAGES,
            response_model=ClassificationList,
            temperature=0,
            logit_bias=closing,
            max_retries=0,
        )
    assert len(reply.classification_list) >= 100
