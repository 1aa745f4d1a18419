"""The files and variables that deployment scripts name."""

import tomllib

from tests.support.mesh import REPO

FILES = {
    "deploy/Dockerfile.gateway": [],
    "deploy/Dockerfile.grammar": [],
    "deploy/Dockerfile.worker": ["ARG PIP_EXTRA_INDEX_URL"],
    "deploy/docker-compose.yml": [
        "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}",
        "${PUBLISH:-127.0.0.1:8000}",
        *("REPLIQUE_API_KEY", "REPLIQUE_RPC_SECRET", "REDIS_PASSWORD", "HF_TOKEN"),
    ],
    "deploy/docker-compose.gpu.yml": ["${GPUS:-1}"],
    "deploy/kubernetes/kustomization.yaml": [],
    "deploy/kubernetes/gateway.yaml": ["replique-gateway", "api-key", "rpc-secret"],
    "deploy/kubernetes/redis.yaml": ["redis-password"],
    "deploy/kubernetes/worker.yaml": ["hf-token"],
    "deploy/grafana/replique.json": [],
    "deploy/slurm/generate.sbatch": [],
    "Makefile": ["\nserve:", "\ntest:", "\ntest-gpu:"],
}


def test_files_keep_their_places_and_variables():
    for name, words in FILES.items():
        text = (REPO / name).read_text()
        assert [word for word in words if word not in text] == [], name


def test_the_package_keeps_its_command_and_extra():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["replique"] == "replique.cli:main"
    assert "flashinfer" in project["optional-dependencies"]
