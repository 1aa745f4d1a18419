"""The two places that a replay can be sent to."""

import asyncio
from typing import Any

import httpx

from replique.api.encoding import decode
from replique.api.routes import Api
from replique.batch.lines import Json
from replique.batch.records import encode
from replique.core.adapters import UnknownAdapterError
from replique.engine.model import LocalModel
from replique.errors import RequestError, UnavailableError
from replique.runtime.discovery import server_url

_BUSY = (429, 502, 503, 504)
_PAUSES = (0.25, 1, 2, 4, 8, 16)
"""Seconds before each further try at a busy server."""


class LocalTarget:
    def __init__(self, model: LocalModel) -> None:
        self.fingerprint = model.fingerprint
        self.max_model_len = model.info().max_model_len
        self.concurrency = model.concurrency
        self._api = Api(model.frontend)
        self.adapters = _adapters(self._api.models.cards())

    async def call(self, url: str, body: Json) -> Json:
        return await self._api.call(url, decode(encode(body)))


class ServerTarget:
    def __init__(self, url: str, api_key: str | None, concurrency: int, timeout: float) -> None:
        self.fingerprint = ""
        self.max_model_len = 0
        self.adapters: dict[str, str] = {}
        """These are known after `connect`."""
        self.concurrency = concurrency
        self._url = server_url(url)
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=concurrency)
        self._http = httpx.AsyncClient(headers=headers, timeout=timeout, limits=limits)

    async def connect(self) -> None:
        try:
            cards = (await self._send("GET", "/v1/models"))["data"]
            card, self.adapters = cards[0], _adapters(cards)
            self.fingerprint, self.max_model_len = card["system_fingerprint"], card["max_model_len"]
        except (LookupError, TypeError, RequestError):
            raise UnavailableError(
                f"{self._url} is not a Replique server: /v1/models gives no fingerprint."
            ) from None
        if not self.fingerprint:
            raise UnavailableError(f"{self._url} has no worker yet; try again once it is healthy.")

    async def call(self, url: str, body: Json) -> Json:
        return await self._send("POST", url, encode(body))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(self, method: str, route: str, content: bytes | None = None) -> Any:
        for pause in (*_PAUSES, None):
            try:
                response = await self._http.request(method, self._url + route, content=content)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                cause = str(error) or type(error).__name__
                raise UnavailableError(f"{self._url} does not answer ({cause}).") from error
            if response.status_code not in _BUSY or pause is None:
                break
            await asyncio.sleep(pause)
        if response.status_code in (401, 403):
            raise UnavailableError(
                f"{self._url} wants an API key; give the right one with --api-key."
            )
        try:
            if response.is_success:
                return response.json()
            refusal = response.json()["error"]
            if response.status_code in (400, 413) or refusal["code"] == UnknownAdapterError.code:
                field = refusal["param"] or ""
                raise RequestError(field, refusal["message"].removeprefix(f"{field}: "))
        except RequestError:
            raise
        except (ValueError, LookupError, TypeError):
            pass
        excerpt = " ".join(response.text.split())[:200]
        raise UnavailableError(f"{self._url}{route} answered {response.status_code}: {excerpt}")


def _adapters(cards: list[Json]) -> dict[str, str]:
    return {card["system_fingerprint"]: card["id"] for card in cards if "parent" in card}
