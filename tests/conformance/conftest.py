import pytest

pytest.register_assert_rewrite("tests.conformance.client")


@pytest.fixture(scope="module")
def client(mesh):
    from tests.conformance.client import Client

    with Client(mesh) as client:
        yield client
