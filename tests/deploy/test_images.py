"""The Dockerfiles' install steps, run in clean virtual environments."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.mesh import REPO, Service, free_port, wait_until_healthy

SERVICES = ("grammar", "worker", "gateway")


def stages(service):
    """Each stage's instructions, as (keyword, argument)."""
    text = (REPO / f"deploy/Dockerfile.{service}").read_text().replace("\\\n", "")
    return [
        re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in text.split("\nFROM ")[1:]
    ]


def install(service, folder):
    """Follow the build stage, with `folder` as the root. Return the environment's folder."""
    source, root = folder / "source", folder / "replique"
    context = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPO, text=True).split("\0")
    ignored = (REPO / ".dockerignore").read_text().split()
    context = [name for name in context if name and name.partition("/")[0] not in ignored]
    for keyword, argument in stages(service)[0]:
        if keyword == "COPY":
            for name in context if argument == ". ." else argument.split()[:-1]:
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(REPO / name, source / name, follow_symlinks=False)
        elif keyword == "RUN":
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            subprocess.run(
                argument.replace("/opt/replique", str(root)),
                shell=True,
                check=True,
                cwd=source,
                env=os.environ | {"PATH": path, "PYTHONPATH": ""},
            )
    shutil.rmtree(source)
    return root


@pytest.mark.parametrize("service", SERVICES)
def test_image_runs_replique_as_a_numbered_user_other_than_root(service):
    settings = dict(stages(service)[-1])
    assert int(settings["USER"]) > 0
    assert json.loads(settings["ENTRYPOINT"]) == ["replique"]
    assert json.loads(settings["CMD"])[0] == service


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_installed_images_serve_together_and_only_the_worker_has_torch(tiny_model, tmp_path):
    roots = {service: install(service, tmp_path / service) for service in SERVICES}
    with_torch = [
        name for name, root in roots.items() if any(root.glob("lib/*/site-packages/torch"))
    ]
    assert with_torch == ["worker"]

    ports = {service: free_port() for service in SERVICES}
    grammar, worker = (f"127.0.0.1:{ports[name]}" for name in ("grammar", "worker"))

    def start(service, *flags):
        command = [roots[service] / "bin/replique", service, *flags]
        return Service(command, ports[service], " ready address=", variables={"PYTHONPATH": ""})

    with (
        start("grammar", "--listen", grammar) as pod,
        start("worker", tiny_model, "--listen", worker, "--grammar", grammar),
        start("gateway", tiny_model, "--workers", worker, "--port", ports["gateway"]) as gateway,
    ):
        pod.wait_ready()
        wait_until_healthy(gateway.wait_ready())
        body = {"model": str(tiny_model), "prompt": "Well?", "guided_choice": ["yes", "no"]}
        reply = httpx.post(f"{gateway.url}/v1/completions", json=body, timeout=300).json()
    assert reply["choices"][0]["text"] in ("yes", "no")
