"""Whether a checkpoint generates, embeds or classifies: from its files and flags, without torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from replique.errors import Setting, StartupError
from replique.inference.config import PoolingFlags
from replique.inference.models.sentence_transformers import read_modules

Kind = Literal["embedding", "sequence", "token", "reward", "process reward"]

_KINDS: dict[str, Kind] = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForRewardModel": "reward",
    "ForProcessRewardModel": "process reward",
    "Model": "embedding",
}
_ARCHITECTURE = re.compile(rf"(\w+?)(?:Text)?(?<!LMHead)({'|'.join(_KINDS)})")


class Recognized(NamedTuple):
    kind: Kind | None
    """None if it generates."""
    stem: str = ""
    """The family's part of an architecture that has no LM head, such as `Llama`."""


def pooling_kind(folder: Path, config: Mapping[str, Any], flags: PoolingFlags) -> Recognized:
    """`config` is config.json, with its overrides."""
    named = config.get("architectures")
    name = str(named[0]) if named and isinstance(named, list) else "This model"
    found = _ARCHITECTURE.fullmatch(name)
    stem, kind = (found[1], _KINDS[found[2]]) if found else ("", None)
    if kind in ("reward", "process reward") and stem != "Qwen2":
        return Recognized(None)  # Each maker has its own head under this name.

    pools = flags.runner == "pooling" or flags.convert not in ("auto", "generate")
    if "generate" in (flags.runner, flags.convert):
        if pools:
            raise StartupError("The flags ask both to generate and to pool; keep one of them.")
        if kind:
            raise StartupError(
                f"{name} has no LM head, so it cannot generate; drop ",
                Setting("--runner" if flags.runner == "generate" else "--task", "generate"),
                ".",
            )
    elif flags.convert in ("classify", "reward") and kind in (None, "embedding"):
        raise StartupError(
            f"{name} has no head to {flags.convert} with; use a checkpoint that has, or if these "
            "weights hold score.weight, name its architecture in ",
            Setting("--hf-overrides"),
            ".",
        )
    elif flags.convert == "embed" or (not kind and (pools or "Pooling" in read_modules(folder))):
        kind = "embedding"
    if flags.pooler_config and not kind:
        raise StartupError(
            Setting("--pooler-config"),
            f" is for pooling, and {name} generates; drop it, or add ",
            Setting("--runner", "pooling"),
            ".",
        )
    return Recognized(kind, stem)
