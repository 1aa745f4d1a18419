"""What a trainer has asked of a worker: its weights and adapters, and any pause or sleep."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from replique.core.adapters import (
    MAX_ADAPTERS,
    MAX_NAME_LENGTH,
    MAX_PATH_LENGTH,
    NAME,
    PATH,
    Adapter,
    UnknownAdapterError,
)
from replique.errors import RequestError, UnavailableError

PauseMode = Literal["abort", "wait", "keep"]
"""What becomes of running requests: they end now, run to their end, or go on later."""

WEIGHTS, KV_CACHE, SCHEDULING = "weights", "kv_cache", "scheduling"
_GRAPHS = "cuda_graph"  # SGLang's tag. Graphs go and come with the memory that they point into.
_TAGS = (WEIGHTS, KV_CACHE, SCHEDULING, _GRAPHS)


@dataclass(frozen=True, slots=True)
class ControlState:
    """A whole state and not a change, so a worker that missed some needs only the newest."""

    version: int = 0
    """A later state has a higher one."""
    paused: bool = False
    asleep: frozenset[str] = frozenset()
    """The tags that have been put to sleep."""
    mode: PauseMode = "keep"
    """Of the last pause or sleep."""
    weights_path: str = ""
    """Where the last update came from, if it was read from disk."""
    weights_digest: str = ""
    """Empty until the first update. Beside a path, empty asks for whatever is there now."""
    adapters: tuple[Adapter, ...] = ()

    @property
    def halted(self) -> bool:
        return self.paused or bool(self.asleep)

    @property
    def has_unread_paths(self) -> bool:
        """Whether it asks for files whose digest no worker has found yet."""
        has_update = bool(self.weights_path) and not self.weights_digest
        return has_update or not all(each.digest for each in self.adapters)

    def pause(self, mode: Any) -> Self:
        return replace(self, paused=True, mode=read_mode(mode))

    def resume(self) -> Self:
        return replace(self, paused=False)

    def sleep(self, level: Any, mode: Any) -> Self:
        if type(level) is not int or not 0 <= level <= 2:
            raise RequestError("level", "must be 0, 1 or 2")
        return replace(self.release(None if level else [SCHEDULING]), mode=read_mode(mode))

    def release(self, tags: Any) -> Self:
        """Running requests finish first, unless a pause has already said what becomes of them."""
        released = read_tags([WEIGHTS, KV_CACHE] if tags is None else tags)
        mode = self.mode if self.halted else "wait"
        return replace(self, asleep=self.asleep | released, mode=mode)

    def wake_up(self, tags: Any) -> Self:
        return replace(self, asleep=self.asleep - read_tags(_TAGS if tags is None else tags))

    def update_weights(self, path: str) -> Self:
        if WEIGHTS in self.asleep:
            raise RequestError("", "The weights are asleep; wake up the tag 'weights' first.")
        return replace(self, weights_path=path, weights_digest="")

    def adapter(self, name: str) -> Adapter | None:
        return next((each for each in self.adapters if each.name == name), None)

    def load_adapter(self, name: Any, path: Any, in_place: bool = False) -> Self:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise RequestError(NAME, f"must be a string of 1 to {MAX_NAME_LENGTH} characters")
        if not name.isprintable():
            raise RequestError(NAME, "must have only printable characters")
        if not isinstance(path, str) or not 0 < len(path) <= MAX_PATH_LENGTH or "\0" in path:
            raise RequestError(
                PATH, f"must name the adapter's folder, in at most {MAX_PATH_LENGTH} characters"
            )
        if self.adapter(name) and not in_place:
            raise RequestError(
                NAME, f"{name!r} has already been loaded; unload it first, or set load_inplace"
            )
        others = tuple(each for each in self.adapters if each.name != name)
        if len(others) >= MAX_ADAPTERS:
            raise RequestError(NAME, f"{MAX_ADAPTERS} adapters are loaded; unload one first")
        return replace(self, adapters=(*others, Adapter(name, path)))

    def unload_adapter(self, name: Any) -> Self:
        if not self.adapter(name):
            raise UnknownAdapterError.of(NAME, name)
        return replace(self, adapters=tuple(each for each in self.adapters if each.name != name))

    def keeps_change(self, before: "ControlState", after: "ControlState") -> bool:
        """Whether it has all that differs between those two, whatever else has changed."""
        names = {each.name for each in {*before.adapters} ^ {*after.adapters}}
        return all(self.adapter(name) == after.adapter(name) for name in names) and all(
            getattr(after, name) in (getattr(before, name), getattr(self, name))
            for name in ("paused", "asleep", "mode", "weights_digest")
        )

    def halts_more_than(self, other: "ControlState") -> bool:
        added = self.paused > other.paused or not self.asleep <= other.asleep
        return added or (self.halted and self.mode != other.mode)

    def check_accepting(self) -> None:
        """As in vLLM, a new request waits only in the mode that keeps running ones."""
        if self.halted and self.mode != "keep":
            state, way_out = ("asleep", "wake it up") if self.asleep else ("paused", "resume it")
            raise UnavailableError(f"The model is {state}; {way_out}, or try again later.")


def read_mode(mode: Any) -> PauseMode:
    if mode not in get_args(PauseMode):
        raise RequestError("mode", "must be abort, wait or keep")
    return mode


def read_tags(tags: Any) -> frozenset[str]:
    listed = list(tags) if isinstance(tags, Iterable) else [tags]
    if not all(tag in _TAGS for tag in listed):
        raise RequestError("tags", f"must be a list of some of {', '.join(_TAGS)}")
    return frozenset(listed) - {_GRAPHS}
