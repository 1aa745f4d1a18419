"""The tokenizer of a model that has none, which can still turn token ids into token ids."""

from pathlib import Path
from typing import Any

import tokenizers

from replique.core.tokenizer_loader import LoadedTokenizer
from replique.errors import RequestError
from replique.text.tokenizer import Tokenizer

NO_TOKENIZER = "needs a tokenizer, and this model's folder has no tokenizer.json"


class NoTokenizer(Tokenizer):
    """An empty vocabulary: every token decodes to nothing, and text is refused."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        empty = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
        self._use(LoadedTokenizer(empty, {}, None, False), tokens=[], ends=())

    def encode_escaped(self, text: str, **_: Any) -> list[int]:
        raise RequestError("", f"Text {NO_TOKENIZER}; give token ids.")
