"""Scripts, batch files and commands, for the tests of `Engine`, `batch` and `verify`."""

import json
import subprocess
import sys
import textwrap

from replique.cli import main
from tests.support.mesh import LIGHT, environment

LIGHT_KEYWORDS = {"device": "cpu", "kv_cache_tokens": 32768, "threads": 1}
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima", "Pune"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": CITY}}


def start_script(folder, source, *arguments, env=None, **options):
    """Run a file as a user would: with no `__main__` guard unless it has one."""
    path = folder / "script.py"
    if not path.exists():
        path.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, path, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=env or environment(),
        **options,
    )


def finish(process):
    """The script's standard output, once it has exited cleanly."""
    with process:
        try:
            output, errors = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output


def snapshot(folder):
    """Any write, even of a file removed again, changes some entry's time."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def user(text):
    return [{"role": "user", "content": text}]


def batch_line(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", **body}}


def sampled_lines(count, max_tokens=12):
    """Of uneven lengths, so that they finish out of order."""
    return [
        batch_line(f"r{n}", messages=user(f"Topic {n}"), max_tokens=1 + n * 7 % max_tokens)
        for n in range(count)
    ]


def write_lines(path, values):
    lines = (value if isinstance(value, str) else json.dumps(value) for value in values)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_batch(model, source, output, *flags):
    return main(["batch", *map(str, (model, source, output, *LIGHT, *flags))])
