"""Every message, field, enum value and call of the two protocols. protos.txt lists them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from replique.proto import grammar_pb2, grammar_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support.mesh import REPO, environment

RELEASED = Path(__file__).with_name("protos.txt").read_text().splitlines()


def describe(module):
    """One line for each thing that a client in any language depends on."""
    file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for call in service.method:
            request = "stream " * call.client_streaming + call.input_type[1:]
            reply = "stream " * call.server_streaming + call.output_type[1:]
            yield f"{file.package}.{service.name}.{call.name}: {request} -> {reply}"
    for message in file.message_type:
        assert getattr(module, message.name).DESCRIPTOR.name == message.name
        yield from describe_message(file.package, message)


def describe_message(scope, message):
    scope = f"{scope}.{message.name}"
    yield scope
    for field in message.field:
        scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        label = "repeated " if field.label == field.LABEL_REPEATED else ""
        if field.proto3_optional:
            label = "optional "
        elif field.HasField("oneof_index"):
            label = f"oneof {message.oneof_decl[field.oneof_index].name} "
        yield f"{scope}.{field.name} = {field.number}: {label}{field.type_name[1:] or scalar}"
    for enum in message.enum_type:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for nested in message.nested_type:
        yield from describe_message(scope, nested)


def test_every_field_keeps_its_name_number_and_type():
    current = {*describe(worker_pb2), *describe(grammar_pb2)}
    assert RELEASED
    assert [line for line in RELEASED if line not in current] == []


@pytest.mark.parametrize(
    ("module", "service", "calls"),
    [
        (worker_pb2_grpc, "Worker", {"GetStatus", "Generate", "Multiplex"}),
        (grammar_pb2_grpc, "Grammar", {"Masks"}),
    ],
)
def test_stubs_and_servicers_can_be_imported(module, service, calls):
    assert {f"{service}Stub", f"add_{service}Servicer_to_server"} <= set(dir(module))
    assert calls <= set(dir(getattr(module, f"{service}Servicer")))


def test_stubs_are_written_by_the_documented_command(tmp_path):
    pytest.importorskip("grpc_tools")
    skipped = shutil.ignore_patterns("*_pb2*", "__pycache__")
    for folder in ("replique", "proto"):
        shutil.copytree(REPO / folder, tmp_path / folder, symlinks=True, ignore=skipped)
    command = [sys.executable, "-m", "replique.proto.generate"]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True)
    for name in ("worker_pb2", "worker_pb2_grpc", "grammar_pb2", "grammar_pb2_grpc"):
        assert (tmp_path / "proto" / f"{name}.py").exists()
