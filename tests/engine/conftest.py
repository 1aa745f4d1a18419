import pytest

from replique import Engine
from tests.support.offline import LIGHT_KEYWORDS


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(model_path=tiny_model, max_running_requests=8, **LIGHT_KEYWORDS) as engine:
        yield engine
