"""A model's tokenizer, and the escaping that keeps a user's text from becoming its markers."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from replique.core.tokenizer_loader import LoadedTokenizer, load_tokenizer
from replique.core.vocabulary import decode_tokens, end_token_ids
from replique.text.escaping import MARK, Escaper, keep_marks
from replique.text.words import Tally, WordEncoder, can_cut

_CHUNK_CHARACTERS = 2**14
_TOKENS_PER_CUT = 32
"""More than cutting a text in two can add."""
_MARKER = re.compile(r"\s*[^\w\s▁].*[^\w\s▁]\s*")
"""What begins and ends with punctuation."""


class TooManyTokens(Exception):
    pass


class Tokenizer:
    def __init__(self, folder: Path, model_eos_token_ids: tuple[int, ...] | None = None) -> None:
        self.folder = folder
        loaded = load_tokenizer(folder)
        ends = end_token_ids(loaded, folder, model_eos_token_ids)
        self._use(loaded, decode_tokens(loaded, folder), ends)

    def _use(self, loaded: LoadedTokenizer, tokens: list[bytes], ends: Collection[int]) -> None:
        self.digest = hashlib.sha256(
            f"{loaded.split_special_tokens} {loaded.source}".encode()
        ).hexdigest()
        self.special_tokens = loaded.special_tokens
        self._backend = backend = tokenizers.Tokenizer.from_str(loaded.source)
        backend.encode_special_tokens = loaded.split_special_tokens
        backend.no_truncation()
        backend.no_padding()

        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        controls = {index: each for index, each in added.items() if each.special or index in ends}
        self.control_tokens: dict[str, int] = {
            each.content: index for index, each in controls.items()
        }
        self._tokens = [b"" if index in controls else data for index, data in enumerate(tokens)]
        names = {index: backend.decode([index], skip_special_tokens=False) for index in added}
        self._control_names = {index: names[index].encode() for index in controls}
        self._bytes = None
        """Each token's, with special ones and without, if a prompt's text is just those joined."""
        if isinstance(backend.decoder, decoders.ByteLevel) and all(
            names[index] == each.content for index, each in added.items()
        ):
            named = [data or self._control_names.get(at, b"") for at, data in enumerate(tokens)]
            self._bytes = named, tokens
        self._other_added = [each for index, each in added.items() if index not in controls]

        sample = backend.encode("a")
        is_added = sample.special_tokens_mask
        before = is_added.index(0) if 0 in is_added else 0
        self.added_counts = before, sum(is_added) - before
        """How many tokens `add_special_tokens` puts before a text, such as BOS, and after it."""
        self._added_ids = sample.ids[:before], sample.ids[before + is_added.count(0) :]
        reads_words = 0 in is_added and can_cut(backend)
        self._words = WordEncoder(backend, list(map(len, tokens))) if reads_words else None

        self.escape = Escaper(self.control_tokens).escape
        self._match_before_marks_go(controls.values(), backend.add_special_tokens)
        steps = [normalizers.Replace(MARK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def __len__(self) -> int:
        return len(self._tokens)

    def escaper(self, template_text: str) -> Callable[[Any], Any]:
        """Like `escape`, and also for the markers in that text that are not control tokens.

        Those are added tokens such as `<tool_response>`. Added words and spaces are not markers.
        """
        markers = [
            token
            for token in self._other_added
            if token.content in template_text and _MARKER.fullmatch(token.content)
        ]
        self._match_before_marks_go(markers, self._backend.add_tokens)
        return Escaper([*self.control_tokens, *(token.content for token in markers)]).escape

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenise a raw prompt, in which the text of a control token becomes that token."""
        return self.encode_escaped(keep_marks(text), add_special_tokens=add_special_tokens)

    def encode_escaped(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        tally: Tally | None = None,
        max_tokens: float = math.inf,
        max_wordless: float = math.inf,
    ) -> list[int]:
        """Tokenise a prompt whose untrusted parts went through `escape`.

        It may raise `TooManyTokens` past `max_tokens`, and does so early if it is far past.
        Only a tokenizer that reads text word by word keeps the `tally`, and has `max_wordless`.
        """
        if self._words is None:
            if max_tokens < math.inf:
                self._count_in_chunks(text, max_tokens)
            return self._encode_whole(text, add_special_tokens)
        token_ids = self._words.encode(text, tally or Tally(), max_tokens, max_wordless)
        if len(token_ids) > max_tokens:
            raise TooManyTokens
        if add_special_tokens:
            token_ids[:0] = self._added_ids[0]
            token_ids += self._added_ids[1]
        return token_ids

    def controls_in(self, text: str) -> list[tuple[str, int]]:
        """The name and id of each control token that a raw prompt of this text would have."""
        if self.escape(text) == text:  # Far quicker than tokenising.
            return []
        token_ids = dict.fromkeys(self.encode(text, add_special_tokens=False))
        return [
            (self._control_names[each].decode(), each)
            for each in token_ids
            if each in self._control_names
        ]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of a whole prompt."""
        if self._bytes is None:
            return self._backend.decode_batch([token_ids], skip_special_tokens)[0]
        # The library takes six times as long, and 90 bytes for each token.
        table, data = self._bytes[skip_special_tokens], bytearray()
        size = len(table)
        for token_id in token_ids:
            if token_id < size:
                data += table[token_id]
        return data.decode(errors="replace")

    def decode_token(self, token_id: int) -> bytes:
        """A token's bytes. Control tokens and a padded vocabulary's spare ids have none."""
        return self._tokens[token_id] if token_id < len(self._tokens) else b""

    def decode_token_with_controls(self, token_id: int) -> bytes:
        return self.decode_token(token_id) or self._control_names.get(token_id, b"")

    def label(self, token_id: int) -> str:
        """How a token is shown beside its logprob. Part of a character is shown as OpenAI does."""
        data = self.decode_token_with_controls(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _encode_whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch call releases the interpreter lock.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _count_in_chunks(self, text: str, max_tokens: float) -> None:
        """That takes little memory, and stops early."""
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            count += len(self._encode_whole(text[start : start + _CHUNK_CHARACTERS]))
            if (count := count - _TOKENS_PER_CUT) > max_tokens:
                raise TooManyTokens

    @staticmethod
    def _match_before_marks_go(tokens: Collection[AddedToken], add: Callable[[Any], int]) -> None:
        """The normaliser deletes the marks, so a token matched after it could not be escaped."""
        add(
            [
                AddedToken(
                    each.content,
                    single_word=each.single_word,
                    lstrip=each.lstrip,
                    rstrip=each.rstrip,
                    normalized=False,
                )
                for each in tokens
                if each.normalized
            ]
        )
