"""The compile failure: a forced tool call whose eager automaton has 15,831 states."""

import instructor
import openai
import pytest
from pydantic import BaseModel, Field

from replique.hub import resolve_model
from replique.vocabulary import Vocabulary

MESSAGES = [{"role": "user", "content": "请列出法律文件的分类，并给出风险等级。"}]


class ClassificationItem(BaseModel):
    name: str = Field(max_length=20, title="分类名")
    risk_level: int = Field(ge=0, lt=8, title="风险等级")


class ClassificationList(BaseModel):
    classification_list: list[ClassificationItem] = Field(min_length=100, title="分类名的列表")


def favouring(mesh, is_favoured):
    tokens = Vocabulary.from_folder(resolve_model(mesh.model, weights=False)).tokens
    return {str(index): 100 for index, token in enumerate(tokens) if is_favoured(token)}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "favoured",
    [
        pytest.param((b"]", b'"'), id="short names"),
        pytest.param((b"]",), id="any names", marks=pytest.mark.slow),
    ],
)
def test_instructor_gets_a_valid_array_of_100(mesh, favoured):
    client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-", max_retries=0, timeout=1800)
    reply = instructor.from_openai(client).chat.completions.create(
        model=mesh.model,
        messages=MESSAGES,
        response_model=ClassificationList,
        temperature=0,
        logit_bias=favouring(mesh, lambda token: token in favoured),
        max_retries=0,
    )
    assert len(reply.classification_list) >= 100
