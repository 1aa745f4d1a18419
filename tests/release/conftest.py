import httpx
import pytest


@pytest.fixture(scope="module")
def client(tiny_mesh):
    with httpx.Client(base_url=tiny_mesh.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def post(client):
    def post(route, **body):
        response = client.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return post
