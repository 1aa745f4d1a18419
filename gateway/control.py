"""The routes by which a trainer changes the server, as vLLM, SGLang and prime-rl name them."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from replique.api.encoding import Json, decode
from replique.api.errors import StatusError
from replique.core.adapters import AdapterReport, UnknownAdapterError
from replique.core.control import KV_CACHE, ControlState, PauseMode
from replique.errors import RequestError
from replique.frontend import Frontend
from replique.frontend.fields import CheckedFields, Flag, Text
from replique.gateway.config import GatewayConfig
from replique.gateway.connection import Connection, json_response
from replique.gateway.workers.control import FleetControl

FLAG = "--enable-control-routes"

_MAX_BODY_BYTES = 64 * 2**10
_FROM_DISK = "save the weights and call /update_weights_from_disk, or use an Engine in the trainer"
_REFUSED = {
    f"/{name}": reason
    for names, reason in (
        (
            "init_weight_transfer_engine shutdown_weight_transfer_engine start_weight_update "
            "start_draft_weight_update finish_weight_update init_weights_update_group "
            "destroy_weights_update_group update_weights_from_distributed init_broadcaster",
            f"weights are not received over NCCL; {_FROM_DISK}",
        ),
        (
            "update_weights_from_tensor update_weights_from_ipc",
            f"its body is a pickle, which is never read; {_FROM_DISK}",
        ),
        (
            "load_lora_adapter_from_tensors",
            "its body is a pickle, which is never read; save it and call /v1/load_lora_adapter",
        ),
        ("collective_rpc", "no method is called by name; docs/training.md lists the routes"),
    )
    for name in names.split()
}

_Handler = Callable[[Json], Awaitable[Json]]


class UpdateRequest(CheckedFields):
    model_path: Annotated[Text, Field(min_length=1, max_length=4096)] = Field(
        validation_alias=AliasChoices("model_path", "weight_dir")
    )
    load_format: Literal["auto", "safetensors"] = "auto"

    unsupported: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ("abort_all_requests", "keep_pause"), "is not supported; call /pause first"
        ),
        "weight_version": "is not supported; system_fingerprint names the weights",
    }


class AdapterRequest(CheckedFields):
    lora_name: Text


class LoadAdapterRequest(AdapterRequest):
    lora_path: Text
    load_inplace: Flag | None = Field(None, validation_alias=AliasChoices("load_inplace", "upsert"))


class VllmPauseRequest(CheckedFields):
    mode: PauseMode | None = None
    wait_for_inflight_requests: bool = False
    """The older way to ask for `wait`."""
    clear_cache: bool = True


class SleepRequest(CheckedFields):
    level: int = 1
    mode: PauseMode = "abort"


class PauseRequest(CheckedFields):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class TagsRequest(CheckedFields):
    tags: Annotated[list[Text], Field(max_length=16, fail_fast=True)] | None = None


class ControlRoutes:
    def __init__(
        self, control: FleetControl | None, frontend: Frontend, config: GatewayConfig
    ) -> None:
        self._fleet_control, self._frontend = control, frontend
        self._config = replace(config, max_body_bytes=min(config.max_body_bytes, _MAX_BODY_BYTES))

    def routes(self) -> list[Route]:
        changing: dict[str, _Handler] = {
            "/update_weights_from_disk": self._update,
            "/update_weights": self._update_or_receive,
            "/v1/load_lora_adapter": self._load_new_adapter,
            # prime-rl sends each step's adapter here, under one name, and retries on 404.
            "/load_lora_adapter": partial(self._load_adapter, in_place=True),
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/unload_lora_adapter": self._unload_adapter,
            "/pause": self._pause,
            "/resume": self._resume,
            "/pause_generation": self._pause_generation,
            "/continue_generation": self._resume,
            "/sleep": self._sleep,
            "/wake_up": self._wake_up,
            "/release_kv_cache_memory": self._release_cache,
            "/release_memory_occupation": self._release,
            "/resume_memory_occupation": self._wake_up,
            "/reset_prefix_cache": self._reset_cache,
        }
        return [
            *(self._route(path, handler, "POST") for path, handler in changing.items()),
            self._route("/flush_cache", self._reset_cache, "GET", "POST"),
            Route("/is_paused", self._is_paused),
            Route("/is_sleeping", self._is_sleeping),
            *(Route(path, _refuse, methods=["POST"], include_in_schema=False) for path in _REFUSED),
        ]

    def _route(self, path: str, handler: _Handler, *methods: str) -> Route:
        async def answer(request: Request) -> Response:
            self._check_allowed(request)
            connection = Connection(request.scope, request.receive, _never_sends, self._config)
            try:
                body = await connection.read_body(lambda _: None)
            except ClientDisconnect:
                return Response(status_code=400)
            return json_response(await handler(_with_query(request, body)))

        return Route(path, answer, methods=methods)

    def _check_allowed(self, request: Request) -> None:
        if not self._config.enable_control_routes:
            message = (
                f"{request.scope['path']} changes the server, and is off; start it with {FLAG}."
            )
            raise StatusError(403, "control_routes_off", message)
        # Any web page can have a browser send a plain request to loopback.
        if not self._config.api_key and {"origin", "sec-fetch-site"} & {*request.headers}:
            raise StatusError(
                403, "forbidden", "A browser may call this route only with an API key."
            )

    @property
    def _control(self) -> FleetControl:
        assert self._fleet_control
        return self._fleet_control

    async def _change(self, transition: Callable[[ControlState], ControlState]) -> Json:
        behind = await self._control.change(transition)
        return {"workers_behind": behind} if behind else {}

    async def _state(self) -> ControlState:
        control = self._fleet_control
        return await control.state() if control else self._frontend.stream.info().control

    async def _update(self, body: Json) -> Json:
        path = UpdateRequest.parse(body).model_path
        outcome = await self._change(lambda state: state.update_weights(path))
        fingerprint = self._frontend.fingerprint()
        message = f"The fingerprint is now {fingerprint}."
        return {"success": True, "message": message, "system_fingerprint": fingerprint, **outcome}

    async def _update_or_receive(self, body: Json) -> Json:
        """prime-rl sends a folder here, and vLLM's clients the start of an NCCL transfer."""
        if body.get("weight_dir") is None:
            raise _refusal("/update_weights", _REFUSED["/start_weight_update"])
        try:
            return await self._update(body)
        except RequestError as error:
            raise error.at("weight_dir") if error.field == "model_path" else error from None

    async def _load_new_adapter(self, body: Json) -> Json:
        try:
            return await self._load_adapter(body, in_place=False)
        except UnknownAdapterError as error:  # TRL would take a 404 to mean that there is no route.
            raise RequestError(error.field, error.reason) from None

    async def _load_adapter(self, body: Json, in_place: bool) -> Json:
        asked = LoadAdapterRequest.parse(body)
        name, path = asked.lora_name, asked.lora_path
        replaces = in_place if asked.load_inplace is None else asked.load_inplace
        outcome = await self._change(lambda state: state.load_adapter(name, path, replaces))
        fingerprint = self._frontend.with_adapter(name, "lora_name").fingerprint()
        return {**self._adapters(), "system_fingerprint": fingerprint, **outcome}

    async def _unload_adapter(self, body: Json) -> Json:
        name = AdapterRequest.parse(body).lora_name
        outcome = await self._change(lambda state: state.unload_adapter(name))
        return self._adapters() | outcome

    def _adapters(self) -> Json:
        return AdapterReport.of(self._frontend.stream.info().control.adapters)._asdict()

    async def _pause(self, body: Json) -> Json:
        asked = VllmPauseRequest.parse(body)
        mode = asked.mode or ("wait" if asked.wait_for_inflight_requests else "abort")
        outcome = await self._change(lambda state: state.pause(mode))
        if asked.clear_cache:
            await self._control.reset_cache()
        return {"status": "paused", **outcome}

    async def _pause_generation(self, body: Json) -> Json:
        """In SGLang new requests wait, even once the running ones are aborted."""
        if PauseRequest.parse(body).mode == "abort":
            await self._change(lambda state: state.pause("abort"))
        return {"status": "paused", **await self._change(lambda state: state.pause("keep"))}

    async def _resume(self, _: Json) -> Json:
        return {"status": "resumed", **await self._change(ControlState.resume)}

    async def _sleep(self, body: Json) -> Json:
        asked = SleepRequest.parse(body)
        outcome = await self._change(lambda state: state.sleep(asked.level, asked.mode))
        return {"status": "sleeping", "level": asked.level, **outcome}

    async def _wake_up(self, body: Json) -> Json:
        tags = TagsRequest.parse(body).tags or None
        outcome = await self._change(lambda state: state.wake_up(tags))
        asleep = (await self._state()).asleep
        return {"status": "sleeping" if asleep else "awake", "tags": tags, **outcome}

    async def _release(self, body: Json) -> Json:
        tags = TagsRequest.parse(body).tags or None
        return {"status": "sleeping", **await self._change(lambda each: each.release(tags))}

    async def _release_cache(self, _: Json) -> Json:
        outcome = await self._change(lambda state: state.release([KV_CACHE]))
        return {"status": "kv_cache_released", **outcome}

    async def _reset_cache(self, _: Json) -> Json:
        await self._control.reset_cache()
        return {"success": True}

    async def _is_paused(self, _: Request) -> Response:
        return json_response({"is_paused": (await self._state()).paused})

    async def _is_sleeping(self, _: Request) -> Response:
        return json_response({"is_sleeping": bool((await self._state()).asleep)})


async def _refuse(request: Request) -> Response:
    raise _refusal(request.scope["path"], _REFUSED[request.scope["path"]])


def _refusal(path: str, reason: str) -> RequestError:
    return RequestError("", f"{path} is not supported: {reason}.")


def _with_query(request: Request, body: bytes) -> Json:
    """vLLM reads options from the query and SGLang from the body, and clients mix them up."""
    options, query = decode(body) if body.strip() else {}, request.query_params
    for name in query:
        value = query.getlist(name) if name == "tags" else query[name]
        if options.get(name) is None:
            options[name] = value
        elif str(options[name]).lower() != str(value).lower():
            raise RequestError(name, "has one value in the query and another in the body")
    return options


async def _never_sends(_: Any) -> None:
    """Starlette sends the replies of these routes."""
