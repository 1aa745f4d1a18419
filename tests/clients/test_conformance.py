"""Requests modelled on faults that were reported against other servers."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mesh import REPO

SUITE = REPO.parent / "shared" / "conformance"


@pytest.mark.skipif(not SUITE.is_dir(), reason=f"the conformance suite is not at {SUITE}")
def test_every_conformance_case_passes(mesh):
    runner = runpy.run_path(str(SUITE / "run.py"))
    server = runner["Server"](mesh.url)
    cases = json.loads((SUITE / "cases.json").read_text(encoding="utf-8"))
    # Side by side, which is quicker and also has each case run under changing load.
    with ThreadPoolExecutor(len(cases)) as threads:
        checks = {case["name"]: threads.submit(runner["check"], server, case) for case in cases}
    assert {name: check.exception() for name, check in checks.items() if check.exception()} == {}
