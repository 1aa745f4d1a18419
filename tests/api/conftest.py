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
