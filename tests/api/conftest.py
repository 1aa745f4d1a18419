import pytest

from tests.support.scripted import scripted_frontend, serve_gateway


@pytest.fixture(scope="module")
def http():
    with serve_gateway(scripted_frontend()) as client:
        yield client


@pytest.fixture(autouse=True)
def stream():
    return scripted_frontend().stream


@pytest.fixture(scope="module")
def client(http):
    """OpenAI's SDK, which here also checks each reply against its own types."""
    from openai import OpenAI

    url = str(http.base_url.join("/v1"))
    with OpenAI(base_url=url, api_key="-", max_retries=0, _strict_response_validation=True) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def anthropic_client(http):
    """Anthropic's SDK, which checks replies in the same way."""
    from anthropic import Anthropic

    checked = {"max_retries": 0, "_strict_response_validation": True}
    with Anthropic(base_url=str(http.base_url), api_key="-", **checked) as sdk:
        yield sdk
