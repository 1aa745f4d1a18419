"""Print what one service needs installed: `python deploy/requirements.py gateway`.

It is the project's own list of dependencies, less the heavy ones that the service never imports.
"""

import argparse
import re
import tomllib
from pathlib import Path

UNUSED = {
    "gateway": {"numba", "torch"},  # It loads its tokenizer with transformers.
    "grammar": {"safetensors", "torch", "transformers"},
    "worker": set(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("service", choices=UNUSED)
    unused = UNUSED[parser.parse_args().service]
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"]:
        if re.split(r"[^\w.-]", requirement)[0] not in unused:
            print(requirement)


if __name__ == "__main__":
    main()
