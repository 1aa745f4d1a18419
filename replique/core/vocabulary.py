"""Each token's bytes: all that masks and detokenisation need of a tokenizer."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from replique.core.tokenizer_loader import LoadedTokenizer, load_tokenizer
from replique.errors import StartupError
from replique.runtime.hub import read_json
from replique.runtime.model_source import ModelSource

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE = "▁"
# GPT-2's byte alphabet moves the bytes that do not print to the code points from 256 on.
_TO_LATIN1 = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class TokenizerSource(NamedTuple):
    """A model's tokenizer, which `--tokenizer` may place in another folder."""

    folder: Path
    model_eos_token_ids: tuple[int, ...]
    """These stay the model's own. The tokenizer may add one."""

    @classmethod
    def of(cls, source: ModelSource, model_folder: Path) -> Self:
        given = (source.hf_overrides or {}).get("eos_token_id")
        ends = configured_eos_token_ids(model_folder) if given is None else _eos_token_ids(given)
        return cls(source.tokenizer_folder(model_folder), ends)

    def exists(self) -> bool:
        return (self.folder / "tokenizer.json").exists()


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[bytes, ...]
    """By id. Control tokens, end tokens and a padded vocabulary's spare ids are empty."""
    eos_token_ids: tuple[int, ...]

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        size: int | None = None,
        model_eos_token_ids: tuple[int, ...] | None = None,
    ) -> "Vocabulary":
        """Read a model folder's tokenizer. `size` is the model's, which may be padded."""
        loaded = load_tokenizer(folder)
        decoded = decode_tokens(loaded, folder)
        ends = end_token_ids(loaded, folder, model_eos_token_ids)
        size = size or len(decoded)
        decoded += [b""] * (size - len(decoded))
        tokens = tuple(b"" if index in ends else decoded[index] for index in range(size))
        return cls(tokens, tuple(sorted(end for end in ends if end < size)))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def digest(self) -> str:
        """Names this vocabulary between workers, pods and Redis."""
        shape = json.dumps([self.eos_token_ids, [len(token) for token in self.tokens]])
        return hashlib.sha256(shape.encode() + b"".join(self.tokens)).hexdigest()[:32]


def decode_tokens(loaded: LoadedTokenizer, folder: Path) -> list[bytes]:
    """Each token's bytes, by id. Special tokens have none."""
    tokenizer = json.loads(loaded.source)
    pieces = tokenizer["model"]["vocab"]
    if isinstance(pieces, list):  # Unigram lists (piece, score) by id.
        pieces = {piece: token_id for token_id, (piece, _) in enumerate(pieces)}
    decode = _piece_decoder(tokenizer, folder)
    decoded = {token_id: decode(piece) for piece, token_id in pieces.items()}
    # Added tokens are not written in the byte alphabet, but do have SentencePiece's spaces.
    decode_added = str.encode if decode is _decode_byte_level else decode
    for added in tokenizer["added_tokens"]:
        decoded[added["id"]] = b"" if added["special"] else decode_added(added["content"])
    return [decoded.get(token_id, b"") for token_id in range(max(decoded) + 1)]


def end_token_ids(
    loaded: LoadedTokenizer, folder: Path, of_model: tuple[int, ...] | None = None
) -> set[int]:
    """The tokenizer's end token and the model's, which by default are read from `folder`."""
    own = () if loaded.eos_token_id is None else (loaded.eos_token_id,)
    return {*(configured_eos_token_ids(folder) if of_model is None else of_model), *own}


def configured_eos_token_ids(folder: Path) -> tuple[int, ...]:
    """The end tokens that generation_config.json lists, or else config.json."""
    for name in ("generation_config.json", "config.json"):
        config = read_json(folder / name)
        ends = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        if ends is not None:
            return _eos_token_ids(ends)
    return ()


def _eos_token_ids(value: Any) -> tuple[int, ...]:
    ends = value if isinstance(value, list) else [value]
    if not all(type(end) is int for end in ends):
        raise StartupError(f"eos_token_id is {value!r}; give a token id or a list of them.")
    return tuple(ends)


def _piece_decoder(tokenizer: dict[str, Any], folder: Path) -> Callable[[str], bytes]:
    """A token's bytes must not depend on its neighbours, which rules out WordPiece and its like."""
    decoders = list(_steps(tokenizer.get("decoder")))
    for step in decoders:
        if not _is_known(step):
            raise StartupError(
                f"{folder / 'tokenizer.json'} has the decoder {json.dumps(step):.100}, which is "
                "not supported; use a model with a byte-level or SentencePiece tokenizer."
            )
    steps = [
        *decoders,
        *_steps(tokenizer.get("pre_tokenizer")),
        *_steps(tokenizer.get("normalizer")),
    ]
    if any(step["type"] == "ByteLevel" for step in steps):
        return _decode_byte_level
    if any(
        _SPACE in (step.get("replacement"), step.get("content"), _pattern(step)) for step in steps
    ):
        return _decode_sentencepiece
    raise StartupError(
        f"{folder / 'tokenizer.json'} is neither byte-level nor SentencePiece, so its tokens' "
        "text is unknown; use a model with one of those."
    )


def _is_known(decoder: dict[str, Any]) -> bool:
    match decoder["type"]:
        case "Metaspace":
            return decoder["replacement"] == _SPACE
        case "Replace":
            return (_pattern(decoder), decoder["content"]) == (_SPACE, " ")
        case "Strip":  # SentencePiece's space before a whole text, which is no token's concern.
            return (decoder["content"], decoder["stop"]) == (" ", 0)
    return decoder["type"] in ("ByteLevel", "ByteFallback", "Fuse")


def _pattern(step: dict[str, Any]) -> str | None:
    return step.get("pattern", {}).get("String")


def _decode_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # A piece stored as plain text, outside the byte alphabet.
        return piece.encode()


def _decode_sentencepiece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


def _steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for key in ("decoders", "pretokenizers", "normalizers"):
            for inner in component.get(key, ()):
                yield from _steps(inner)
    elif component:
        yield component
