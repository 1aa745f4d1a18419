"""How long a worker's context is: as asked, or the longest that the model and the memory allow."""

import logging

from replique.errors import Setting, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.cache import BlockLayout
from replique.inference.execution.group import Group
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.step import Tables
from replique.inference.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_MAX_TABLE_ENTRIES = 2**31 * 15 // 16
"""Tables have int32 indices, and states take a part of them."""


def context_length(config: WorkerConfig, model: ModelSpec) -> int:
    if config.max_model_len is None:
        return model.max_positions
    if config.max_model_len > model.max_positions:
        raise StartupError(
            Setting("--max-model-len"),
            f" {config.max_model_len} is past the model's own context of {model.max_positions} "
            "tokens; lower it.",
        )
    return config.max_model_len


def longest_that_fits(
    slots: int, longest: int, layout: BlockLayout, memory: MemoryBudget, group: Group
) -> int:
    """On every rank, up to `longest`."""
    fitting = group.least(memory.longest_context(layout, longest))
    indexed = _MAX_TABLE_ENTRIES // (slots + 1) // (layout.page_size + layout.tables)
    # With no room at all, sizing the cache gives the error.
    context = max(min(fitting, indexed * layout.page_size), 1)
    if 1 < context < longest and group.rank == 0:
        logger.warning(
            "The context is %d tokens, the longest that fits; the model allows %d.",
            context,
            longest,
        )
    return context


def tables_for(slots: int, context: int, layout: BlockLayout) -> Tables:
    tables = Tables(slots, layout.blocks_for(context), context)
    if tables.size >= 2**31:
        raise StartupError(
            f"{slots} sequences of {context} tokens are too many to index; lower ",
            Setting("--max-num-seqs"),
            " or ",
            Setting("--max-model-len"),
            ".",
        )
    return tables
