"""The routes from which trainers read the server's settings, in vLLM's and SGLang's shapes."""

from collections.abc import Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from replique import __version__
from replique.api.encoding import Json
from replique.api.routes import Api
from replique.frontend.fields import Fields
from replique.gateway.config import GatewayConfig
from replique.gateway.connection import json_response

_VLLM_VERSION = "0.36.0"
"""The release whose routes these follow."""


class _WorldSizeRequest(Fields):
    include_dp: bool = True


class InformationRoutes:
    def __init__(self, api: Api, config: GatewayConfig, workers: Callable[[], int]) -> None:
        self._api, self._frontend, self._config, self._workers = api, api.frontend, config, workers

    def routes(self) -> list[Route]:
        answers: dict[str, Callable[[Request], Json]] = {
            "/version": self._version,
            "/server_info": self._server,
            "/get_server_info": self._server,
            "/model_info": self._model,
            "/get_model_info": self._model,
            "/get_world_size": self._world_size,
            "/openapi.json": lambda request: _paths(request.app.routes),
        }
        return [_route(path, answer) for path, answer in answers.items()]

    def _version(self, _: Request) -> Json:
        # TRL takes this for vLLM's version, and would not ask an old one for sampling masks.
        if self._config.return_sampling_mask:
            return {"version": f"{_VLLM_VERSION}+replique.{__version__}"}
        return {"version": __version__}

    def _model(self, _: Request) -> Json:
        info, name = self._frontend.stream.info(), self._api.models.own_name
        return {
            "model_path": info.control.weights_path or name,
            "served_model_name": name,
            "is_generation": info.pooler is None,
            "system_fingerprint": self._frontend.fingerprint(info.fingerprint),
        }

    def _server(self, request: Request) -> Json:
        info, workers = self._frontend.stream.info(), self._workers()
        model = {
            "model": self._api.models.own_name,
            "dtype": info.dtype,
            "max_model_len": info.max_model_len,
            "logprobs_mode": self._frontend.logprobs_mode,
            "return_sampling_mask": self._config.return_sampling_mask,
        }
        parallel = {
            "tensor_parallel_size": info.tp_size,
            "pipeline_parallel_size": 1,
            # TRL sends no adapters to several replicas, since vLLM would give each to only one.
            "data_parallel_size": 1 if info.max_lora_rank else workers,
            "world_size": info.tp_size,
        }
        lora = {"max_lora_rank": info.max_lora_rank, "max_loras": info.max_loras}
        return {
            "vllm_config": {
                "model_config": model,
                "parallel_config": parallel,
                "lora_config": lora if info.max_lora_rank else None,
            },
            **self._model(request),
            "dtype": info.dtype.removeprefix("torch."),
            "context_length": info.max_model_len,
            "tp_size": info.tp_size,
            "dp_size": workers,
            "version": __version__,
        }

    def _world_size(self, request: Request) -> Json:
        asked = _WorldSizeRequest.parse(request.query_params)
        workers = self._workers() if asked.include_dp else 1
        return {"world_size": workers * self._frontend.stream.info().tp_size}


def _route(path: str, answer: Callable[[Request], Json]) -> Route:
    async def endpoint(request: Request) -> Response:
        return json_response(answer(request))

    return Route(path, endpoint)


def _paths(routes: Sequence[Route]) -> Json:
    """Paths and methods alone. Clients look here to see whether a route exists."""
    paths: Json = {
        route.path_format: {method.lower(): {} for method in sorted(route.methods or ())}
        for route in routes
        if route.include_in_schema
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Replique", "version": __version__},
        "paths": paths,
    }
