"""Finding a draft model, and refusing one that cannot guess the served model's tokens."""

from functools import partial
from itertools import zip_longest
from pathlib import Path

from replique.core.tokenizer_loader import load_tokenizer
from replique.core.vocabulary import TokenizerSource, decode_tokens
from replique.errors import Message, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.models.config import read_model_spec
from replique.inference.models.files import TensorFiles
from replique.inference.models.formats.detection import check_tensor_names
from replique.inference.models.mtp import mtp_spec
from replique.inference.models.spec import ModelSpec
from replique.runtime.model_source import ModelSource


def read_draft_model(
    config: WorkerConfig, target: ModelSpec, *, weights: bool
) -> tuple[Path, ModelSpec]:
    """It runs on the served model's kernels, and so in its dtype."""
    assert config.spec_model
    source = ModelSource(config.spec_model, config.spec_revision, download_dir=config.download_dir)
    try:
        folder = source.model_folder(weights=False)
        spec = read_model_spec(folder, str(target.dtype).removeprefix("torch."))
        if weights:
            folder = source.model_folder(
                weights=True, check_index=partial(check_tensor_names, spec)
            )
            # An EAGLE head's config may pass for a whole model's, but only a head has this tensor.
            if "fc.weight" in TensorFiles(folder, spec.tensor_names):
                raise StartupError(f"{config.spec_model} is an EAGLE head; give a whole model.")
    except StartupError as error:
        raise StartupError(Message("The draft model cannot be used: ", error.message)) from error
    if spec.pooler:
        raise StartupError(f"The draft model {config.spec_model} does not generate; give another.")
    return folder, spec


def check_drafting(config: WorkerConfig, target: ModelSpec, tokenizer: TokenizerSource) -> None:
    """Refuse what can be refused without any weights."""
    if config.proposer and target.pooler:
        raise StartupError("A pooling model has nothing to draft; drop the speculative settings.")
    if config.proposer == "mtp":
        mtp_spec(target)
    elif config.proposer == "draft_model":
        folder, draft = read_draft_model(config, target, weights=False)
        if tokenizer.exists() and (folder / "tokenizer.json").exists():
            difference = _compare_tokens(folder, tokenizer.folder)
        else:  # Then the sizes are all that there is to go by.
            difference = _compare_sizes(draft, target)
        if difference:
            raise StartupError(
                f"The draft model {config.spec_model} has another vocabulary: {difference}; give "
                "one with the served model's tokenizer."
            )


def _compare_tokens(draft: Path, target: Path) -> str | None:
    """Special tokens have no text, so they may have other names. The padding may differ too."""
    tokens = (decode_tokens(load_tokenizer(folder), folder) for folder in (draft, target))
    for token_id, (its, served) in enumerate(zip_longest(*tokens, fillvalue=b"")):
        if its != served:
            texts = [each.decode(errors="backslashreplace") for each in (its, served)]
            return f"its token {token_id} is {texts[0]!r}, not {texts[1]!r}"
    return None


def _compare_sizes(draft: ModelSpec, target: ModelSpec) -> str | None:
    if draft.vocab_size == target.vocab_size:
        return None
    return f"it has {draft.vocab_size} tokens, not {target.vocab_size}"
