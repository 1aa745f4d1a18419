"""Just enough of an OpenAI client to compare replies."""

from dataclasses import dataclass
from typing import Any

import httpx

from replique.errors import RepliqueError
from replique.runtime.discovery import server_url

OPTIONAL_FIELDS: dict[str, Any] = {"logprobs": True, "top_k": 1, "repetition_penalty": 1.1}
"""Fields that not every server takes, each with a value to probe it with."""


class CheckError(RepliqueError):
    """The experiments cannot run, which says nothing about determinism."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    tokens: tuple[str, ...] = ()
    logprobs: tuple[float, ...] = ()
    """Empty, like `tokens`, where the server reports none."""


class ChatClient:
    """Safe to share between threads."""

    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        self.refused_fields: list[str] = []
        self.fingerprints: set[str] = set()
        self._url = server_url(url)
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
            # A server may close a connection that is idle just as we reuse it.
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self.model = model or self._first_model()

    def close(self) -> None:
        self._http.close()

    def find_refused_fields(self) -> None:
        """Learn which optional fields to leave out from now on."""
        probe = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        self.chat(probe)
        for name, value in OPTIONAL_FIELDS.items():
            body = {"model": self.model, **probe, name: value}
            if self._send("/v1/chat/completions", body).status_code in (400, 422):
                self.refused_fields.append(name)

    def chat(self, body: dict[str, Any]) -> Reply:
        body = {name: value for name, value in body.items() if name not in self.refused_fields}
        answer = self._json("/v1/chat/completions", {"model": self.model, **body})
        try:
            choice = answer["choices"][0]
            entries = (choice.get("logprobs") or {}).get("content") or []
            if fingerprint := answer.get("system_fingerprint"):
                self.fingerprints.add(fingerprint)
            message = choice["message"]
            thoughts = message.get("reasoning_content") or message.get("reasoning") or ""
            return Reply(
                thoughts + (message.get("content") or ""),
                tuple(entry["token"] for entry in entries),
                tuple(entry["logprob"] for entry in entries),
            )
        except (AttributeError, LookupError, TypeError) as error:
            raise CheckError(f"{self._url} did not answer with a chat completion.") from error

    def _first_model(self) -> str:
        try:
            return self._json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError) as error:
            raise CheckError(f"{self._url} lists no model; name one with --model.") from error

    def _json(self, route: str, body: dict[str, Any] | None = None) -> Any:
        response = self._send(route, body)
        if response.status_code in (401, 403):
            raise CheckError(f"{self._url} wants an API key; give the right one with --api-key.")
        if not response.is_success:
            excerpt = " ".join(response.text.split())[:300]
            raise CheckError(f"{self._url}{route} answered {response.status_code}: {excerpt}")
        try:
            return response.json()
        except ValueError as error:
            raise CheckError(f"{self._url}{route} did not answer with JSON.") from error

    def _send(self, route: str, body: dict[str, Any] | None) -> httpx.Response:
        try:
            return self._http.request("POST" if body else "GET", self._url + route, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise CheckError(f"{self._url} cannot be reached ({error}); is it running?") from error
