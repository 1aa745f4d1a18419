"""A model's tokenizer, without transformers."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from replique.core.vocabulary import Vocabulary
from replique.errors import StartupError
from replique.runtime.hub import read_json
from replique.text.escaping import MARK, Escaper, keep_marks


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(f"{folder} has no tokenizer.json; save a fast tokenizer there.")
        try:
            source = path.read_text(encoding="utf-8-sig")
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise StartupError(f"{path} cannot be read ({error}); download it again.") from error
        kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
        if kind.startswith("GPT2Tokenizer"):
            _drop_digit_splitting(backend)
        digest = hashlib.sha256(f"{kind} {source}".encode()).hexdigest()
        self._use(backend, Vocabulary.from_folder(folder).tokens, digest)

    def _use(self, backend: tokenizers.Tokenizer, tokens: Sequence[bytes], digest: str) -> None:
        self._backend, self._tokens, self.digest = backend, tokens, digest
        added = self._backend.get_added_tokens_decoder()
        controls = {index: token for index, token in added.items() if not self.decode_token(index)}
        self.control_tokens: dict[str, int] = {
            token.content: index for index, token in sorted(controls.items())
        }
        self._control_names = {index: name.encode() for name, index in self.control_tokens.items()}
        self.escape = Escaper(self.control_tokens).escape
        self._delete_marks_after_finding(list(controls.values()))
        self._backend.no_truncation()
        self._backend.no_padding()

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenise a raw prompt, in which the text of a control token becomes that token."""
        return self.encode_escaped(keep_marks(text), add_special_tokens=add_special_tokens)

    def encode_escaped(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenise a prompt whose untrusted parts went through `escape`."""
        # Unlike `encode`, the batch call releases the interpreter lock.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of a whole prompt."""
        return self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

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

    def _delete_marks_after_finding(self, controls: list[tokenizers.AddedToken]) -> None:
        # A control token matched after normalisation would be matched with its mark gone.
        self._backend.add_special_tokens(
            [
                tokenizers.AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in controls
                if token.normalized
            ]
        )
        steps = [normalizers.Replace(MARK, "")]
        if self._backend.normalizer is not None:
            steps.append(self._backend.normalizer)
        self._backend.normalizer = normalizers.Sequence(steps)


def _drop_digit_splitting(backend: tokenizers.Tokenizer) -> None:
    # transformers ignores this step for GPT2Tokenizer, which changes how SmolLM2's prompts
    # split whitespace before a digit. Other servers' prompts come from transformers.
    steps = backend.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence):
        kept = [step for step in steps if not isinstance(step, pre_tokenizers.Digits)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(kept)
