"""A worker's settings. Only the model, the dtypes, device and attention backend change bits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from replique.core.adapters import MAX_RANK
from replique.errors import Setting, StartupError
from replique.runtime.model_source import ModelSource


class PoolingFlags(NamedTuple):
    runner: str = "auto"
    convert: str = "auto"
    pooler_config: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class WorkerConfig(ModelSource):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """auto is the model's dtype."""
    quantization: str | None = None
    """Detected from the checkpoint. If given, it must agree."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "generate", "embed", "classify", "reward"] = "auto"
    pooler_config: dict[str, Any] | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    attention_backend: Literal["auto", "triton", "flashinfer"] = "auto"
    tp_size: int = 1
    share_gpu: bool = False
    """Put all ranks on one GPU, talking over gloo. It serves to test tensor parallelism."""
    threads: int | None = None
    """CPU threads for all ranks together. None follows the CPUs that the job was given."""

    max_model_len: int | None = None
    """None takes the model's own context length, or the longest that fits."""
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    """One step's token budget. None picks one for the device."""
    max_queued_requests: int | None = None
    """Requests that may wait for a place in the batch. None means no limit."""
    memory_fraction: float = 0.9
    """The share of the device's memory that weights, activations and the KV cache may take."""
    kv_cache_tokens: int | None = None
    """A fixed KV cache size, in place of one sized from free memory."""

    prefix_cache: bool = True
    cuda_graphs: bool = True
    tma: bool = True
    """If False, a Hopper GPU runs the kernels of earlier GPUs, in order to test them."""
    overlap: bool | None = None
    """Launch a step before reading the previous one. None means on a GPU only."""
    speculation: bool = True
    spec_method: Literal["auto", "draft_model", "mtp"] = "auto"
    """auto is draft_model if there is a `spec_model`, and otherwise only n-grams draft."""
    spec_model: str | None = None
    """A draft model's folder or hub id."""
    spec_revision: str | None = None
    spec_tokens: int | None = None
    """The most tokens that a model guesses in a round."""

    enable_lora: bool = False
    lora_modules: dict[str, str] | None = None
    """Adapters to load at the start: each one's folder or hub id, by name. Any turns LoRA on."""
    max_lora_rank: int = 16
    max_loras: int = 4
    """Adapters on the device, and so in one batch. Requests for others wait their turn."""

    @property
    def proposer(self) -> Literal["draft_model", "mtp"] | None:
        """The kind of model that drafts, beside n-grams."""
        if not self.speculation:
            return None
        return "mtp" if self.spec_method == "mtp" else "draft_model" if self.spec_model else None

    @property
    def pooling(self) -> PoolingFlags:
        return PoolingFlags(self.runner, self.convert, self.pooler_config)

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self)).items():
            value = getattr(self, name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise StartupError(f"{name} is {value!r}; use one of {', '.join(get_args(kind))}.")
            least = 0 if name == "max_queued_requests" else 1
            counts = kind in (int, int | None) and value is not None
            if counts and not (isinstance(value, int) and value >= least):
                raise StartupError(f"{name} is {value!r}; use a whole number from {least} up.")
        if self.kv_cache_dtype == "fp8" and self.attention_backend == "flashinfer":
            raise StartupError(
                "FlashInfer does not read an FP8 KV cache; use ",
                Setting("--attention-backend", "triton"),
                ", or leave out ",
                Setting("--kv-cache-dtype"),
                ".",
            )
        if not 0 < self.memory_fraction <= 1:
            raise StartupError(
                f"The memory fraction is {self.memory_fraction}; use a number above 0, up to 1."
            )
        if self.lora_modules:
            object.__setattr__(self, "enable_lora", True)
        if self.enable_lora and self.max_lora_rank > MAX_RANK:
            raise StartupError(Setting("--max-lora-rank"), f" may be at most {MAX_RANK}.")
        self._check_speculation()

    def _check_speculation(self) -> None:
        method, given = self.spec_method, self.spec_model
        if method == "draft_model" and not given:
            raise StartupError(
                "The speculative method draft_model needs ", Setting("--spec-model"), "."
            )
        if method == "mtp" and given and Path(given) != Path(self.model):
            raise StartupError(
                f"Draft heads apart from their model, such as {given}, are not supported; leave "
                "it out for the model's own MTP layer, or give a whole model as a draft_model."
            )
