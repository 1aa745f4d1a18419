import json

import httpx
import pytest

from tests.support.mesh import REPO, environment
from tests.support.offline import finish, snapshot, start_script

IMPORT_ALL = """
    import importlib, json, os, sys

    WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
    ACTIONS = "os.mkdir os.rename os.remove socket.bind socket.connect sqlite3.connect".split()
    actions = []

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & WRITING and arguments[0] != os.devnull
        if writes or event in ACTIONS:
            actions.append(f"{event} {arguments}")

    sys.addaudithook(watch)
    for name in sys.argv[1].split():
        importlib.import_module(name)
    heavy = sorted({"torch", "transformers"} & sys.modules.keys())
    for name in sys.argv[2].split():
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name not in ("flashinfer", "triton"):
                raise
    print(json.dumps({"actions": actions, "heavy": heavy}))
"""


def modules(*folders):
    for folder in folders:
        for path in sorted((REPO / folder).rglob("*.py")):
            name = ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__")
            if not name.endswith("__main__"):
                yield name if folder == "replique" else f"replique.{name}"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    home = folder / "home"
    home.mkdir()
    before = snapshot(home)
    light = " ".join(modules("gateway", "grammar_service", "proto", "replique"))
    rest = " ".join(modules("inference", "kernels"))
    env = {name: value for name, value in environment().items() if "CACHE" not in name}
    env |= {"HOME": str(home), "TMPDIR": str(home), "PYTHONDONTWRITEBYTECODE": "1"}
    report = json.loads(finish(start_script(folder, IMPORT_ALL, light, rest, env=env, cwd=home)))
    return report | {"home_changed": snapshot(home) != before}


def test_importing_every_module_writes_nothing_and_opens_no_socket(imported):
    assert imported["actions"] == []
    assert not imported["home_changed"]


def test_only_inference_and_kernels_import_torch(imported):
    assert imported["heavy"] == []


def test_serving_gateway_and_grammar_pod_have_not_loaded_torch(tiny_mesh):
    body = {"messages": [{"role": "user", "content": "Hi"}], "guided_regex": "[ab]{3}"}
    httpx.post(f"{tiny_mesh.url}/v1/chat/completions", json=body, timeout=120).raise_for_status()
    has_torch = {
        role: any("libtorch" in region.path for region in process.memory_maps())
        for process in tiny_mesh.descendants()
        for role in {"gateway", "grammar", "worker"}.intersection(process.cmdline())
    }
    assert has_torch == {"gateway": False, "grammar": False, "worker": True}
