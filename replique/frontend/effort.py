"""`reasoning_effort`, as the variables that chat templates read."""

from collections.abc import Mapping
from typing import Any

from replique.text.probes import probe_message, try_render
from replique.text.template import ChatTemplate

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")


class EffortVariables:
    def __init__(self, template: ChatTemplate) -> None:
        messages = [probe_message("user")]
        self._refused = {
            effort
            for effort in ("none", *_EFFORTS)
            if not try_render(template, messages, (), variables={"reasoning_effort": effort})
        }

    def of(
        self, effort: str | None, given: Mapping[str, Any], warnings: list[str]
    ) -> dict[str, Any]:
        """The variables for an effort. A switch that the caller has `given` stays as it is."""
        if not effort:
            return {}
        is_switched = any(name in given for name in _SWITCHES)
        variables: dict[str, Any] = (
            {} if is_switched else dict.fromkeys(_SWITCHES, effort != "none")
        )
        accepted = [each for each in _EFFORTS if each not in self._refused]
        if effort not in self._refused:
            variables["reasoning_effort"] = effort
        elif effort != "none" and accepted:
            rank = _EFFORTS.index
            nearest = min(accepted, key=lambda each: abs(rank(each) - rank(effort)))
            warnings.append(f"reasoning_effort: the model has no {effort!r}, so it got {nearest!r}")
            variables["reasoning_effort"] = nearest
        return variables
