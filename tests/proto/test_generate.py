import pytest

from replique.proto.generate import generate
from tests.support.mesh import REPO


def test_committed_stubs_match_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    generate(tmp_path)
    fresh = {path.name: path.read_text() for path in (tmp_path / "replique/proto").iterdir()}
    assert fresh == {path.name: path.read_text() for path in (REPO / "proto").glob("*_pb2*.py*")}
