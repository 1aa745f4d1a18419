import json

import pytest

from replique.errors import GrammarError
from tests.support.offline import user

CODE = {"type": "string", "format": "date", "pattern": "^[xy]$"}
PARAMETERS = {"type": "object", "properties": {"code": CODE}, "required": ["code"]}


def call(engine, **more):
    tool = {"type": "function", "function": {"name": "act", "parameters": PARAMETERS, **more}}
    sampling = {"seed": 1, "max_new_tokens": 30, "finish_within_limit": True}
    return engine.chat(user("Go"), sampling, tools=[tool], tool_choice=tool)


def test_a_contradicted_format_gives_a_warning_unless_the_tool_is_strict(engine):
    for _ in ("compiled", "cached"):
        result = call(engine)
        (warning,) = result["meta_info"]["warnings"]
        assert warning.startswith("tools[0].function.parameters.properties.code.format: ")
        assert json.loads(result["tool_calls"][0]["function"]["arguments"])["code"] in ("x", "y")
    with pytest.raises(GrammarError, match=r"properties\.code: no JSON value"):
        call(engine, strict=True)
