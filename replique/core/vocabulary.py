"""Each token's bytes: all that masks and detokenisation need of a tokenizer."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from replique.errors import StartupError
from replique.runtime.hub import read_json

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[bytes, ...]
    """Indexed by token id. Control tokens and a padded vocabulary's spare ids are empty."""
    eos_token_ids: tuple[int, ...]

    @classmethod
    def from_folder(cls, folder: Path, size: int | None = None) -> "Vocabulary":
        """Read a model folder's tokenizer. `size` is the model's, which may be padded."""
        tokenizer = read_json(folder / "tokenizer.json")
        if not tokenizer:
            raise StartupError(f"{folder} has no tokenizer.json; save a fast tokenizer there.")
        pieces = tokenizer["model"]["vocab"]
        if isinstance(pieces, list):  # Unigram lists (piece, score) by id.
            pieces = {piece: token_id for token_id, (piece, _) in enumerate(pieces)}
        decode = _piece_decoder(tokenizer)
        decoded = {token_id: decode(piece) for piece, token_id in pieces.items()}
        for added in tokenizer.get("added_tokens", []):
            pieces[added["content"]] = added["id"]
            decoded[added["id"]] = b"" if added["special"] else added["content"].encode()

        size = size or max(decoded) + 1
        ends = set(configured_eos_token_ids(folder))
        named = read_json(folder / "tokenizer_config.json").get("eos_token")
        named = named["content"] if isinstance(named, dict) else named
        if named in pieces:
            ends.add(pieces[named])
        tokens = tuple(b"" if index in ends else decoded.get(index, b"") for index in range(size))
        return cls(tokens, tuple(sorted(end for end in ends if end < size)))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def digest(self) -> str:
        """Names this vocabulary between workers, pods and Redis."""
        shape = json.dumps([self.eos_token_ids, [len(token) for token in self.tokens]])
        return hashlib.sha256(shape.encode() + b"".join(self.tokens)).hexdigest()[:32]


def configured_eos_token_ids(folder: Path) -> tuple[int, ...]:
    """The end tokens that generation_config.json lists, or else config.json."""
    for name in ("generation_config.json", "config.json"):
        ends = read_json(folder / name).get("eos_token_id")
        if ends is not None:
            return (ends,) if isinstance(ends, int) else tuple(ends)
    return ()


def _piece_decoder(tokenizer: dict[str, Any]) -> Callable[[str], bytes]:
    kinds = {*_kinds(tokenizer.get("decoder")), *_kinds(tokenizer.get("pre_tokenizer"))}
    if "ByteLevel" not in kinds:
        return _decode_sentencepiece
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = sorted(set(range(256)) - set(visible))
    to_latin1 = {256 + index: byte for index, byte in enumerate(hidden)}

    def decode(piece: str) -> bytes:
        try:
            return piece.translate(to_latin1).encode("latin-1")
        except UnicodeEncodeError:  # A piece stored as plain text, outside the byte alphabet.
            return piece.encode()

    return decode


def _decode_sentencepiece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _kinds(component: dict[str, Any] | None) -> Iterator[str]:
    if component:
        yield component["type"]
        for inner in component.get("decoders") or component.get("pretokenizers") or []:
            yield from _kinds(inner)
