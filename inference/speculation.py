"""Choosing a worker's drafter, and joining it to the model that drafts on the device."""

import logging

from replique.inference.config import WorkerConfig
from replique.inference.drafting.draft_model import DraftModelPlanner
from replique.inference.drafting.drafter import FREE_ROWS, MAX_DRAFT, Drafter
from replique.inference.drafting.model_drafter import ModelDrafter
from replique.inference.drafting.mtp import MtpPlanner
from replique.inference.drafting.rounds import RoundPlanner
from replique.inference.execution.draft_model import DraftModelProposer
from replique.inference.replica import Replica
from replique.inference.scheduling.caches.manager import CacheManager

_DEFAULT_TOKENS = {"draft_model": 4, "mtp": 3}

logger = logging.getLogger(__name__)


def make_drafter(
    config: WorkerConfig, replica: Replica, cache: CacheManager, overlap: bool
) -> Drafter:
    free_rows = FREE_ROWS[replica.device.type] if config.speculation else 0
    if config.spec_revision and config.speculation and config.proposer != "draft_model":
        logger.warning(
            "The revision %s has no effect, as no draft model is set.", config.spec_revision
        )
    if not config.proposer:
        if config.spec_tokens and config.speculation:
            logger.warning("N-gram drafts size themselves, whatever number of tokens is set.")
        return Drafter(free_rows)
    assert replica.shard
    proposer = replica.shard.proposer
    planner: RoundPlanner
    if isinstance(proposer, DraftModelProposer):
        planner = DraftModelPlanner(
            proposer.capacity, proposer.context, config.prefix_cache, overlap
        )
    else:
        planner = MtpPlanner(cache)
    length = config.spec_tokens or _DEFAULT_TOKENS[config.proposer]
    if length > MAX_DRAFT:
        logger.warning("A draft has at most %d tokens, not %d.", MAX_DRAFT, length)
    return ModelDrafter(free_rows, planner, replica.runner, length, proposer.pass_cost)
