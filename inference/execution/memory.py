"""How much fits: the step's token budget, and the context and the cache in what memory is left."""

from bisect import bisect_right
from pathlib import Path

import torch

from replique.errors import Setting, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.cache import BlockLayout
from replique.inference.models.lora import adapter_bytes
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import ExpertProducts
from replique.runtime.host import available_memory

GIB = 2**30
STEP_DRAFTS = 512
"""The most drafted tokens in a step."""
_CUDA_OVERHEAD = GIB
"""The context, compiled kernels and graphs, which torch's allocator does not count."""
_CPU_CACHE_BYTES = 4 * GIB
"""Host memory is shared with other jobs, so the cache takes more only if one context needs it."""
_DRAFT_CACHE_SHARE, _DRAFT_CONTEXTS = 1 / 8, 64
"""A draft model serves few sequences at a time, so its cache is held to both."""
_EXPERT_ROWS = 1024
"""With fewer in a step, an expert does not repay reading its weights, and pads much of a tile."""
_ROOMY_CACHE_BYTES = 8 * GIB
"""A longer step must leave the cache at least this."""
_LARGE_GPU_BYTES = 32 * GIB


class MemoryBudget:
    """One rank's share of a device. Create it before any rank loads weights."""

    def __init__(
        self,
        config: WorkerConfig,
        model: ModelSpec,
        folder: Path,
        device: torch.device,
        drafting: int = 0,
    ) -> None:
        """`drafting` is the size of the weights that only draft."""
        stored = None if config.load_format == "dummy" else folder
        self._estimated_weights = model.weight_bytes(config.tp_size, stored) + drafting
        self._config, self._model, self._device = config, model, device
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(device)
            sharers = config.tp_size if config.share_gpu else 1
            allowed = int(min(free, config.memory_fraction * total)) // sharers - _CUDA_OVERHEAD
            self._reserved_before = torch.cuda.memory_reserved(device)
            # At 64 tokens a processor, a matmul's tiles come in whole waves.
            processors = torch.cuda.get_device_properties(device).multi_processor_count
            default_step = 64 * processors if allowed >= _LARGE_GPU_BYTES else 2048
        else:
            allowed = int(config.memory_fraction * available_memory()) // config.tp_size
            default_step = 512
        self.step_tokens = config.max_num_batched_tokens or default_step
        self._allowed = allowed
        self._adapter_bytes = 0
        if config.enable_lora:
            slot = adapter_bytes(model, config.max_lora_rank, config.tp_size)
            self._adapter_bytes = config.max_loras * slot
        self._estimated_weights += self._adapter_bytes

    def check_weights(self) -> None:
        needed = self._estimated_weights + self._working_bytes()
        if needed - self._adapter_bytes <= self._allowed < needed:
            raise StartupError(
                f"The adapters' slots need {_gib(self._adapter_bytes)} on each rank, and the model "
                f"leaves {_gib(self._allowed - needed + self._adapter_bytes)}; lower ",
                Setting("--max-loras"),
                " or ",
                Setting("--max-lora-rank"),
                ".",
            )
        if needed > self._allowed:
            raise StartupError(
                f"The model needs {_gib(needed)} on each rank's "
                f"{self._device.type} device and {_gib(self._allowed)} may be used; free memory, "
                "raise ",
                Setting("--gpu-memory-utilization"),
                " or ",
                Setting("--tp-size"),
                ", or use a quantised checkpoint.",
            )

    def longest_context(self, layout: BlockLayout, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can have beside the loaded weights."""
        wanted, page_size = self._config.kv_cache_tokens, layout.page_size
        lengths = range(page_size, limit + 2 * page_size, page_size)
        if wanted:
            pages = bisect_right(lengths, layout.blocks_for(wanted), key=layout.blocks_to_run)
            # The flag's last page is rounded up, and that part is not counted.
            return min(limit, pages * page_size - -wanted % page_size)

        def needed(context: int) -> int:
            return self._cache_bytes(layout, layout.blocks_to_run(context), context)

        return min(limit, bisect_right(lengths, self._room(layout), key=needed) * page_size)

    def lengthen_step(self, layout: BlockLayout, context: int) -> None:
        """Double a large GPU's default step for many experts, unless that cramps the cache."""
        config, tokens = self._config, self.step_tokens
        is_large_gpu = self._device.type == "cuda" and self._allowed >= _LARGE_GPU_BYTES
        if config.max_num_batched_tokens or not is_large_gpu:
            return
        experts = (each.routing for each in self._model.weights if isinstance(each, ExpertProducts))
        if all(tokens * each.top_k >= _EXPERT_ROWS * each.experts for each in experts):
            return
        needed = self._cache_bytes(layout, self._least_blocks(layout, context), context)
        self.step_tokens = 2 * tokens
        if self._room(layout) < max(needed, _ROOMY_CACHE_BYTES):
            self.step_tokens = tokens

    def cache_blocks(self, layout: BlockLayout, context: int) -> int:
        """The size of the pool, without the block that pads graphs."""
        config, one_sequence = self._config, layout.blocks_to_run(context)
        free = max(0, self._room(layout) - self._table_bytes(layout, context))
        room, wanted = free // layout.block_bytes - 1, config.kv_cache_tokens
        if wanted is not None and self.longest_context(layout, context) < context:
            raise StartupError(
                Setting("--kv-cache-tokens", str(wanted)),
                f" cannot hold one context of {context} tokens; raise it or lower ",
                Setting("--max-model-len"),
                ".",
            )
        if room < self._least_blocks(layout, context):
            tokens = (
                (room - layout.state_blocks) // layout.tables * layout.page_size
                if wanted
                else self.longest_context(layout, context)
            )
            raise StartupError(
                f"Memory is left for a cache of {max(tokens, 0)} tokens, not "
                f"{wanted or context}; lower ",
                Setting("--kv-cache-tokens" if wanted else "--max-model-len"),
                " to that, free memory or raise ",
                Setting("--gpu-memory-utilization"),
                ".",
            )
        if wanted:
            return layout.blocks_for(wanted)
        if self._device.type == "cpu":
            room = min(room, max(one_sequence, _CPU_CACHE_BYTES // layout.block_bytes))
        return min(room, 4 * config.max_num_seqs * layout.blocks_for(context))

    def set_aside_for_drafts(self, layout: BlockLayout, context: int) -> int:
        """The size of a draft model's pool. It must be asked for before the served model's."""
        room = int(max(0, self._room(layout)) * _DRAFT_CACHE_SHARE)
        if self._device.type == "cpu":
            room = min(room, _CPU_CACHE_BYTES)
        blocks = min(room // layout.block_bytes, _DRAFT_CONTEXTS * layout.blocks_for(context))
        if wanted := self._config.kv_cache_tokens:
            blocks = min(blocks, layout.blocks_for(wanted))
        self._allowed -= (1 + blocks) * layout.block_bytes
        return blocks

    def _room(self, layout: BlockLayout) -> int:
        copied_state = layout.state_blocks * layout.block_bytes
        return self._allowed - self._weight_bytes() - self._working_bytes() - copied_state

    def _least_blocks(self, layout: BlockLayout, context: int) -> int:
        """Those of `--kv-cache-tokens`, or else of one whole context."""
        wanted = self._config.kv_cache_tokens
        return layout.blocks_for(wanted) if wanted else layout.blocks_to_run(context)

    def _cache_bytes(self, layout: BlockLayout, blocks: int, context: int) -> int:
        """With the block that pads graphs, and the tables."""
        return (1 + blocks) * layout.block_bytes + self._table_bytes(layout, context)

    def _table_bytes(self, layout: BlockLayout, context: int) -> int:
        """Every slot's tokens and block table."""
        return self._config.max_num_seqs * (context + layout.blocks_for(context)) * 4

    def _weight_bytes(self) -> int:
        if self._device.type == "cpu":
            return self._estimated_weights
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._device) - self._reserved_before

    def _lora_working_bytes(self) -> int:
        """A product's deltas and partial sums, and a whole adapter on its way to a slot."""
        if not self._config.enable_lora:
            return 0
        model, rank = self._model, self._config.max_lora_rank
        row = 2 * model.widest_row * model.dtype.itemsize + rank * model.widest_row // 64
        return self.step_tokens * row + adapter_bytes(model, rank, 1)

    def _working_bytes(self) -> int:
        """A bound on a step's activations, and its logits with the sampler's copy."""
        model, slots = self._model, self._config.max_num_seqs
        activations = 8 * model.hidden_size + 2 * model.widest_row
        logit_rows = min(self.step_tokens, slots + STEP_DRAFTS)
        # For a long step, a GPU dequantises one weight at a time.
        unpacked = 2 * model.widest_row * model.hidden_size if model.quantization else 0
        values = (self.step_tokens * activations + unpacked) * model.dtype.itemsize
        return values + 2 * logit_rows * model.vocab_size * 4 + self._lora_working_bytes()


def _gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.1f} GiB"
