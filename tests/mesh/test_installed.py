"""Installed outside the checkout, `replique serve` answers."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version

import httpx
import pytest

from tests.support.mesh import LIGHT, REPO, Service, free_port

pytestmark = pytest.mark.skipif(not (REPO / ".git").exists(), reason="needs a git checkout")


def run(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    """Built from a copy, since setuptools leaves files in the tree that it builds."""
    for name in run("git", "-C", REPO, "ls-files", "-co", "--exclude-standard").splitlines():
        if (REPO / name).exists():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / "source" / name, follow_symlinks=False)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "source")
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+file://{REPO}"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("source", "with_dependencies"),
    [
        (wheel, False),
        pytest.param(git_url, False, marks=pytest.mark.slow),
        pytest.param(wheel, True, marks=pytest.mark.slow),
    ],
)
def test_installed_command_answers(source, with_dependencies, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    install = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    if with_dependencies:
        run(*install, source(tmp_path), f"torch=={version('torch').partition('+')[0]}")
    else:
        run(*install, "--no-deps", source(tmp_path))
        # This borrows our libraries, but not the hook of our own editable install.
        (packages,) = venv.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    port = free_port()
    command = [venv / "bin/replique", "serve", tiny_model, "--port", port, *LIGHT]
    with Service(command, port, "Try it:", variables={"PYTHONPATH": ""}).wait_ready() as mesh:
        body = {"model": str(tiny_model), "prompt": "Hello", "regex": "[0-9]{4}"}
        reply = httpx.post(f"{mesh.url}/v1/completions", json=body, timeout=120).json()
        assert re.fullmatch("[0-9]{4}", reply["choices"][0]["text"])
    home = run(venv / "bin/python", "-c", "import replique.gateway as g; print(g.__file__)")
    assert home.startswith(str(venv))
