"""Where a model's files come from, as the flags give it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replique.errors import Setting, StartupError
from replique.runtime.hub import IndexCheck, resolve_model


@dataclass(frozen=True, slots=True)
class ModelSource:
    model: str
    """A folder or a hub id."""
    revision: str | None = None
    tokenizer: str | None = None
    """A folder or a hub id whose tokenizer and chat template replace the model's."""
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    """In place of the hub's cache."""
    hf_overrides: dict[str, Any] | None = None
    """Values that replace those in config.json."""

    def model_folder(self, *, weights: bool, check_index: IndexCheck | None = None) -> Path:
        return resolve_model(
            self.model,
            self.revision,
            weights=weights,
            cache_dir=self.download_dir,
            check_index=check_index,
        )

    def tokenizer_folder(self, model_folder: Path) -> Path:
        if self.tokenizer in (None, self.model) and self.tokenizer_revision is None:
            return model_folder
        folder = resolve_model(
            self.tokenizer or self.model,
            self.tokenizer_revision,
            weights=False,
            cache_dir=self.download_dir,
            main_file="tokenizer.json",
        )
        if not (folder / "tokenizer.json").exists():
            raise StartupError(
                Setting("--tokenizer", self.tokenizer),
                " has no tokenizer.json; save a fast tokenizer there.",
            )
        return folder
