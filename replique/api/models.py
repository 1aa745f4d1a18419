"""The names that a request may ask for: the model's own, and those of its loaded adapters."""

from typing import Any, NamedTuple

from replique.api.encoding import Json
from replique.api.errors import StatusError
from replique.core.request import WorkerInfo
from replique.errors import RequestError, UnavailableError
from replique.frontend import Frontend

_MOST_NAMES_SHOWN = 16


class Choice(NamedTuple):
    name: str
    """What the reply calls the model."""
    frontend: Frontend
    """With the chosen adapter, if any."""


class Models:
    def __init__(self, frontend: Frontend, names: tuple[str, ...]) -> None:
        """With no `names`, any that is not an adapter's means the model itself."""
        self._frontend, self._names = frontend, names
        self.own_name = names[0] if names else ""

    def choose(self, model: Any, lora_path: Any = None) -> Choice:
        if model is not None and not isinstance(model, str):
            raise RequestError("model", "must be a string")
        adapter = self._adapter_of(model) if model else ""
        frontend = self._frontend.with_adapter(adapter, "model").with_adapter(lora_path)
        return Choice(model or self.own_name, frontend)

    def cards(self) -> list[Json]:
        """The model's own come first."""
        return [self.card(name) for name in self._all_names(self._info())]

    def card(self, name: str) -> Json:
        name, frontend = self.choose(name)
        card: Json = {"id": name, "object": "model", "created": 0, "owned_by": "replique"}
        if (info := self._info()) is None:
            return card | {"max_model_len": None, "system_fingerprint": None}
        if adapter := info.control.adapter(frontend.adapter):
            card |= {"root": adapter.path, "parent": self.own_name}
        fingerprint = frontend.fingerprint()
        return card | {"max_model_len": info.max_model_len, "system_fingerprint": fingerprint}

    def _adapter_of(self, model: str) -> str:
        is_own = model in self._names or not self._names
        # Without a worker, another name may yet be an adapter's, so that is no 404.
        info = self._info() if is_own else self._frontend.stream.info()
        if info and info.control.adapter(model):
            return model
        if is_own:
            return ""
        for own in self._names:
            adapter = model.removeprefix(f"{own}:")  # As SGLang writes it.
            if info and info.control.adapter(adapter):
                return adapter
        names = self._all_names(info)
        shown = ", ".join(names[:_MOST_NAMES_SHOWN] + ["..."] * (len(names) > _MOST_NAMES_SHOWN))
        message = f"model: {model!r:.200} does not exist; this server has {shown}"
        raise StatusError(404, "model_not_found", message, "model")

    def _all_names(self, info: WorkerInfo | None) -> list[str]:
        adapters = info.control.adapters if info else ()
        return list(dict.fromkeys([*self._names, *(each.name for each in adapters)]))

    def _info(self) -> WorkerInfo | None:
        try:
            return self._frontend.stream.info()
        except UnavailableError:
            return None
