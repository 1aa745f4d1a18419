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


def favouring(mesh, biases):
    tokens = Vocabulary.from_folder(resolve_model(mesh.model, weights=False)).tokens
    return {str(tokens.index(spelling)): bias for spelling, bias in biases.items()}


@pytest.fixture
def client(mesh):
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-", max_retries=0, timeout=1800) as sdk:
        yield instructor.from_openai(sdk)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "biases",
    [
        # An item's closing brace shares a token with what follows it, be that "," or "]".
        pytest.param({b"}]": 50, b'",': 100}, id="short names"),
        pytest.param({b"}]": 100, b"]": 100}, id="any names", marks=pytest.mark.slow),
    ],
)
def test_instructor_gets_a_valid_array_of_100(client, mesh, biases):
    reply = client.chat.completions.create(
        model=mesh.model,
        messages=MESSAGES,
        response_model=ClassificationList,
        temperature=0,
        max_tokens=4000,
        logit_bias=favouring(mesh, biases),
        max_retries=0,
    )
    assert len(reply.classification_list) == 100
