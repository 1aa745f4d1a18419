"""The real Codex and Claude Code from npm, set up as docs/agents.md says.

No small model would choose the right tool. So its output is either scripted, or real and steered by
a relay that forces a call. Either way, the test decides which command an agent runs.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from replique.core.request import WorkerInfo
from replique.frontend import Frontend, FrontendConfig
from tests.support.families import template_source
from tests.support.mesh import REPO
from tests.support.scripted import END, ScriptedStream, serve_gateway, smol_folder

pytestmark = pytest.mark.slow

PAGE = (REPO / "docs" / "agents.md").read_text()
COMMAND = "expr 6000 + 1234"
THINKING = "<think>\nThe shell can add.\n</think>\n\n"


def install(package, name, tmp_path_factory):
    """The version that the page names."""
    if not shutil.which("npm"):
        pytest.skip("npm is not installed")
    version = re.search(rf"tested with {name} ([\d.]+\d)", " ".join(PAGE.split()))[1]
    folder = tmp_path_factory.mktemp("npm")
    flags = ["--ignore-scripts", "--no-audit", "--prefer-offline", "--prefix", folder]
    subprocess.run(["npm", "install", *flags, f"{package}@{version}"], check=True)
    return folder / "node_modules" / package


def documented(start, url, model):
    """The page's code block that starts so, for our server."""
    block = re.search(rf"```\w+\n({re.escape(start)}.*?)```", PAGE, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8000", url).replace("coder", model)


def run_agent(command, url, home, **variables):
    """It inherits no credentials, and whatever it would send elsewhere comes to our server."""
    proxies = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
    (home / "project").mkdir()
    ended = subprocess.run(
        command,
        cwd=home / "project",
        env={"PATH": os.environ["PATH"], "HOME": str(home), **proxies, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def codex_package(tmp_path_factory):
    return install("@openai/codex", "Codex", tmp_path_factory)


@pytest.fixture
def codex(codex_package, tmp_path):
    """Runs one turn, and gives the items that Codex reports as completed, by their type."""

    def run(url, model, catalog):
        folder = tmp_path / ".codex"
        folder.mkdir()
        config = documented("model =", url, model)
        if catalog:
            (folder / "models.json").write_text(documented('{\n  "models"', url, model))
            config = f'model_catalog_json = "models.json"\n{config}'
        offline = "[analytics]\nenabled = false\n[features]\nplugins = false\n"
        (folder / "config.toml").write_text(f"{config}\n{offline}")
        flags = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        command = ["node", codex_package / "bin" / "codex.js", "exec", *flags, "Add the numbers."]
        output = run_agent(command, url, tmp_path, REPLIQUE_API_KEY="secret")
        events = [json.loads(line) for line in output.splitlines()]
        assert events[-1]["type"] == "turn.completed"
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return {item["type"]: item for item in items}

    return run


class Turns(ScriptedStream):
    """Says each script in turn."""

    def __init__(self, scripts):
        super().__init__()
        self.model = WorkerInfo("scripted", 49152, 40960, (END,))
        self._scripts = iter(scripts)

    def generate(self, request):
        self.say(next(self._scripts))
        return super().generate(request)


@contextmanager
def scripted_server(*scripts):
    """Its URL, and a function that gives the last prompt. It has Qwen3's template."""
    config = FrontendConfig(chat_template=template_source("qwen3"), reasoning_parser="auto")
    frontend = Frontend(smol_folder(), Turns(scripts), config)
    with serve_gateway(frontend, api_key="secret") as http:
        url = str(http.base_url).rstrip("/")
        yield url, lambda: frontend.tokenizer.decode(frontend.stream.requests[-1].prompt_ids)


@contextmanager
def steering_relay(url, steer):
    """Passes requests on to `url`, each after `steer(body)` has changed it."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            steer(body)
            with httpx.stream("POST", url + self.path, json=body, timeout=500) as reply:
                self.send_response(reply.status_code)
                self.send_header("content-type", reply.headers["content-type"])
                self.end_headers()
                self.wfile.writelines(reply.iter_bytes())

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def written(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def test_codex_thinks_and_runs_a_command_and_a_namespaced_tool(codex):
    turns = THINKING + written("exec_command", cmd=COMMAND), written("goals__get_goal")
    with scripted_server(*turns, "It is 7234.") as (url, last_prompt):
        items = codex(url, "smol", catalog=False)
    assert items["command_execution"]["aggregated_output"] == "7234\n"
    assert items["agent_message"]["text"] == "It is 7234."
    start, first_result, second_result = last_prompt().split("<tool_response>")
    assert turns[0] in start
    assert "7234" in first_result
    assert turns[1] in first_result
    assert '"goal"' in second_result


def test_codex_completes_a_turn_with_a_real_model(codex, mesh, tmp_path):
    def steer(body):
        tools = {tool.get("name"): tool for tool in body["tools"]}
        only_this = {"properties": {"cmd": {"const": COMMAND}}, "required": ["cmd"]}
        tools["exec_command"]["parameters"] = only_this
        steps = [
            {"tool_choice": {"type": "function", "name": "exec_command"}},
            {"tool_choice": {"type": "custom", "name": "apply_patch"}},
            {"tool_choice": "none", "regex": r"[A-Za-z0-9 ]{1,30}\."},
        ]
        turn = sum(item["type"].endswith("_output") for item in body["input"])
        form = tools["apply_patch"]["format"]  # Codex's own grammar, but for one new file.
        for rule, narrowed in {"filename": '"note.txt"', "hunk": "add_hunk"}.items():
            pattern, line = f"(?m)^{rule}:.*", f"{rule}: {narrowed}"
            form["definition"], count = re.subn(pattern, line, form["definition"])
            assert count == 1
        limits = {"max_output_tokens": 90, "finish_within_limit": True}
        body |= steps[turn] | limits | {"temperature": 0}

    with steering_relay(mesh.url, steer) as url:
        items = codex(url, mesh.model, catalog=True)
    assert items["command_execution"]["aggregated_output"] == "7234\n"
    assert items["file_change"]["status"] == "completed"
    assert (tmp_path / "project" / "note.txt").exists()
    assert items["agent_message"]["text"].endswith(".")


@pytest.fixture(scope="module")
def claude_package(tmp_path_factory):
    return install("@anthropic-ai/claude-code", "Claude Code", tmp_path_factory)


@pytest.mark.parametrize("limit", [None, 32_000], ids=["as documented", "past the context"])
def test_claude_code_thinks_loads_a_tool_and_runs_a_command(claude_package, tmp_path, limit):
    search = written("ToolSearch", query="select:NotebookEdit")
    turns = search, THINKING + written("Bash", command=COMMAND), "It is 7234."
    with scripted_server(*turns) as (url, last_prompt):
        *exports, launch = documented("export ANTHROPIC", url, "smol").splitlines()
        variables = dict(line.removeprefix("export ").split("=") for line in exports)
        variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        if limit:
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(limit)
            del variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
        command = ["node", claude_package / "cli-wrapper.cjs", "--print", "Add the numbers."]
        command += [*shlex.split(launch)[1:], "--allowed-tools", f"Bash({COMMAND})"]
        assert run_agent(command, url, tmp_path, **variables) == "It is 7234.\n"
    for expected in ('{"name": "NotebookEdit"', turns[1], "<tool_response>\n7234"):
        assert expected in last_prompt()


def test_the_pages_example_for_anthropics_sdk_runs(mesh):
    names = {}
    exec(documented("import anthropic", mesh.url, mesh.model), names)
    names["client"].close()
    assert names["again"].content[0].text == names["first"].content[0].text != ""
