import tomllib
from pathlib import Path

REPO = Path(__file__).parents[1]


def test_every_folder_with_code_is_listed_as_a_package():
    setuptools = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *file.parent.relative_to(REPO / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for file in (REPO / folder).rglob("*.py")
    }
    assert found == set(setuptools["packages"])
