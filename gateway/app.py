"""The gateway as an ASGI application."""

from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from replique.api.errors import StatusError
from replique.api.responses_input import NOT_STORED
from replique.api.routes import ROUTES, Api
from replique.errors import RepliqueError, RequestError, UnavailableError
from replique.frontend import Frontend
from replique.gateway.config import GatewayConfig
from replique.gateway.connection import error_response, json_response
from replique.gateway.control import ControlRoutes
from replique.gateway.endpoint import Endpoint
from replique.gateway.information import InformationRoutes
from replique.gateway.merged_metrics import fetch_pages, merge_pages
from replique.gateway.metrics import GatewayMetrics
from replique.gateway.middleware import ApiKey, RequestIds
from replique.gateway.siblings import Siblings
from replique.gateway.workers.control import FleetControl
from replique.gateway.workers.fleet import Load
from replique.runtime.observability import new_registry

_HEALTH_PATHS = ("/health", "/health_generate", "/ping", "/liveness")


def create_app(
    frontend: Frontend,
    config: GatewayConfig,
    *,
    ready: Callable[[], bool] | None = None,
    load: Callable[[], Load] = Load,
    control: FleetControl | None = None,
    lifespan: Lifespan[Starlette] | None = None,
    registry: CollectorRegistry | None = None,
    siblings: Siblings | None = None,
) -> Starlette:
    """/health answers 200 only while the frontend's stream has a worker and `ready` agrees."""
    api = Api(
        frontend,
        config.model_names,
        config.report_cached_tokens,
        config.return_sampling_mask,
    )
    collected, gateways = registry or new_registry(), siblings or Siblings()
    endpoint = Endpoint(api, config, GatewayMetrics(collected, api.models.own_name, load), gateways)

    async def health(_: Request) -> Response:
        frontend.stream.info()
        if ready is not None and not ready():
            raise UnavailableError("The gateway is not ready for requests.")
        return json_response({"status": "ok"})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": api.models.cards()})

    async def model(request: Request) -> Response:
        return json_response(api.models.card(request.path_params["name"]))

    async def metrics(request: Request) -> Response:
        page, others = generate_latest(collected).decode(), gateways.other_ports()
        if others and request.scope["server"] != ("127.0.0.1", gateways.own["port"]):
            page = merge_pages([page, *await fetch_pages(others, config.api_key)])
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def stored_response(_: Request) -> Response:
        raise RequestError("response_id", NOT_STORED)

    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path in ROUTES),
        *(Route(path, health) for path in _HEALTH_PATHS),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/responses/{rest:path}", stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/metrics", metrics),
        *InformationRoutes(api, config, control.count_workers if control else lambda: 1).routes(),
        *ControlRoutes(control, frontend, config).routes(),
    ]
    return Starlette(
        routes=routes,
        middleware=_middleware(config),
        exception_handlers={HTTPException: _no_such_route, RepliqueError: _refusal},
        lifespan=lifespan,
    )


def _middleware(config: GatewayConfig) -> list[Middleware]:
    layers = [Middleware(RequestIds)]
    if origins := config.allowed_origins:
        anything = ["*"]
        layers.append(Middleware(CORSMiddleware, origins, anything, anything))
    if config.api_key:
        layers.append(Middleware(ApiKey, config.api_key, _HEALTH_PATHS))
    return layers


async def _refusal(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _no_such_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    message = f"There is no route {request.method} {request.scope['path'][:200]}."
    if request.scope["path"].startswith(
        ("/chat/", "/completions", "/responses", "/models", "/embeddings")
    ):
        message += " The base URL must end in /v1."
    elif request.scope["path"].startswith("/v1/v1/"):
        message += " This client adds /v1 itself, so take it off the base URL."
    return error_response(StatusError(status, "not_found", message), request.scope)
