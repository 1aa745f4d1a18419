"""Regenerate the committed stubs: `python -m replique.proto.generate`, in a checkout."""

import subprocess
import sys
from pathlib import Path


def generate(destination: Path) -> None:
    """Write the stubs of every proto file under `destination`/replique/proto."""
    root = Path(__file__).resolve().parents[1]
    # Going through the link makes the stubs import each other as `replique.proto`.
    sources = sorted(str(path.relative_to(root)) for path in root.glob("replique/proto/*.proto"))
    outputs = [f"--{kind}_out={destination}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources]
    subprocess.run(command, cwd=root, check=True)


if __name__ == "__main__":
    generate(Path(__file__).resolve().parents[1])
