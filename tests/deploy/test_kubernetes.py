from importlib import import_module

import pytest
import yaml

from replique.cli.parser import Parser
from tests.support.mesh import REPO

kubernetes_validate = pytest.importorskip("kubernetes_validate")

FOLDER = REPO / "deploy/kubernetes"
OLDEST_KUBERNETES = "1.32"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((FOLDER / name).read_text())
}


def pod(name):
    return MANIFESTS["Deployment", f"replique-{name}"]["spec"]["template"]


def test_every_file_is_applied():
    files = {path.name for path in FOLDER.iterdir()}
    assert files == {"kustomization.yaml", *KUSTOMIZATION["resources"]}


@pytest.mark.parametrize("key", MANIFESTS, ids="/".join)
def test_manifest_fits_the_kubernetes_schema(key):
    kubernetes_validate.validate(MANIFESTS[key], OLDEST_KUBERNETES, strict=True)


def test_schema_check_notices_a_misspelt_field():
    service = MANIFESTS["Service", "replique-grammar"]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            service | {"spec": {"clusterIp": "None"}}, OLDEST_KUBERNETES, strict=True
        )


@pytest.mark.parametrize(
    ("caller", "flag", "callee"),
    [("gateway", "workers", "worker"), ("worker", "grammar", "grammar")],
)
def test_callers_reach_every_replica_through_a_headless_service(caller, flag, callee):
    service = MANIFESTS["Service", f"replique-{callee}"]["spec"]
    [port] = (each["port"] for each in service["ports"])
    assert service["clusterIP"] == "None"
    assert service["selector"] == pod(callee)["metadata"]["labels"]
    assert f"--{flag}=replique-{callee}:{port}" in pod(caller)["spec"]["containers"][0]["args"]
    assert f"--listen=0.0.0.0:{port}" in pod(callee)["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("name", ["gateway", "worker", "grammar"])
def test_arguments_are_ones_that_the_command_takes(name):
    command, *words = pod(name)["spec"]["containers"][0]["args"]
    parser = Parser(prog=command, description="")
    import_module(f"replique.cli.{command}").add_arguments(parser)
    assert parser.parse(words).log_format == "json"


def test_autoscaler_alone_sets_the_number_of_grammar_pods():
    target = MANIFESTS["HorizontalPodAutoscaler", "replique-grammar"]["spec"]["scaleTargetRef"]
    assert "replicas" not in MANIFESTS[target["kind"], target["name"]]["spec"]
    assert "cpu" in pod("grammar")["spec"]["containers"][0]["resources"]["requests"]
