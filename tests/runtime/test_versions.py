import tomllib

import pytest

from replique import Engine
from replique.errors import StartupError
from replique.runtime.versions import TESTED, require_tested, requirement
from tests.support.mesh import REPO


@pytest.mark.parametrize("library", TESTED)
def test_a_version_on_either_side_of_the_tested_ones_is_refused(monkeypatch, library):
    module, ((major, first), (_, last)) = pytest.importorskip(library), TESTED[library]
    require_tested(library)
    for minor in (first - 1, last + 1):
        monkeypatch.setattr(module, "__version__", f"{major}.{minor}.0a0+git")
        with pytest.raises(StartupError, match=f"{major}.{minor}.0a0.*pip install"):
            require_tested(library)


@pytest.mark.parametrize("library", ["numba", "torch"])
def test_the_start_stops_and_the_package_states_the_same_bounds(monkeypatch, tiny_model, library):
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert requirement(library) in project["dependencies"]
    monkeypatch.setitem(TESTED, library, ((99, 0), (99, 1)))
    with pytest.raises(StartupError, match=f"tested with {library} 99.0 to 99.1"):
        Engine(tiny_model, device="cpu", tp_size=1 + (library == "torch"))
