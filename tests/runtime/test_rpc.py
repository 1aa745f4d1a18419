import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from replique.errors import StartupError
from replique.proto.worker_pb2 import GenerateRequest, GetStatusRequest
from replique.proto.worker_pb2_grpc import WorkerStub
from replique.runtime.discovery import Endpoint
from replique.runtime.rpc import RpcServer, Security, open_channel
from tests.support.mesh import write_certificate
from tests.support.scripted_worker import serving

pytestmark = pytest.mark.anyio


async def status_code(target, security):
    async with open_channel(target, security) as channel:
        call = WorkerStub(channel).GetStatus(GetStatusRequest(), metadata=security.metadata)
        return (await call.code()).name


async def test_two_servers_never_share_a_port():
    async with serving() as worker:
        with pytest.raises(StartupError, match="already in use"):
            RpcServer(worker.address, Security())


async def test_secret_guards_everything_but_health():
    async with serving(security=Security("right")) as worker:
        assert await status_code(worker.address, Security("right")) == "OK"
        for wrong in (Security("wrong"), Security()):
            assert await status_code(worker.address, wrong) == "UNAUTHENTICATED"
        async with open_channel(worker.address, Security()) as channel:
            stub = WorkerStub(channel)
            for call in (stub.Generate(GenerateRequest(prompt_ids=[1])), stub.Multiplex()):
                assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
            health = await HealthStub(channel).Check(HealthCheckRequest())
            assert health.status == HealthCheckResponse.SERVING


async def test_tls_checks_the_name_that_an_endpoint_was_found_under(tmp_path):
    cert, key = write_certificate(tmp_path / "ours", "DNS:workers")
    stranger, _ = write_certificate(tmp_path / "theirs", "DNS:workers")
    async with serving(security=Security(tls_cert=cert, tls_key=key)) as worker:
        named = Endpoint(worker.address, "workers")
        assert await status_code(named, Security(tls_ca=cert)) == "OK"
        assert (
            await status_code(named._replace(host="pods"), Security(tls_ca=cert)) == "UNAVAILABLE"
        )
        assert await status_code(named, Security(tls_ca=stranger)) == "UNAVAILABLE"
        assert await status_code(named, Security()) == "UNAVAILABLE"


def test_unusable_security_settings_stop_start_up(tmp_path):
    (tmp_path / "text").write_text("not a certificate")
    for settings, words in (
        ({"tls_cert": tmp_path / "text"}, "both"),
        ({"tls_ca": tmp_path / "absent"}, "cannot be read"),
        ({"tls_ca": tmp_path / "text"}, "not a PEM file"),
        ({"secret": "line\n"}, "printable"),
    ):
        with pytest.raises(StartupError, match=words):
            Security(**settings)


async def test_messages_may_exceed_the_default_four_mebibytes():
    request = GenerateRequest(prompt_ids=[1], cache_salt="x" * 6 * 2**20)
    async with serving() as worker, open_channel(worker.address, Security()) as channel:
        assert (await WorkerStub(channel).Generate(request).read()).fingerprint


async def test_health_can_be_watched_and_services_listed():
    async with serving() as worker, open_channel(worker.address, Security()) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(service="replique.worker.v1.Worker"))
        assert (await watch.read()).status == HealthCheckResponse.SERVING
        worker.stall = 100
        assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING

        questions = [
            ServerReflectionRequest(list_services=""),
            ServerReflectionRequest(file_containing_symbol="replique.worker.v1.Worker"),
        ]
        call = ServerReflectionStub(channel).ServerReflectionInfo(iter(questions))
        listing, description = [reply async for reply in call]
        names = {service.name for service in listing.list_services_response.service}
        assert {"replique.worker.v1.Worker", "grpc.health.v1.Health"} <= names
        assert description.file_descriptor_response.file_descriptor_proto
