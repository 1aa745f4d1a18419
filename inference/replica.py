"""Loading one replica of a model: its ranks, its runner and its identity."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from replique.core.request import WorkerInfo
from replique.core.vocabulary import Vocabulary, configured_eos_token_ids
from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.device import choose_device, make_current
from replique.inference.execution.group import Group, join_group
from replique.inference.execution.ranks import Followers
from replique.inference.execution.runner import Runner
from replique.inference.execution.shard import Shard, context_length
from replique.inference.fingerprint import worker_fingerprint
from replique.inference.models.config import ModelConfig, read_model_config
from replique.inference.models.loading import weights_digest
from replique.runtime.hub import resolve_model


class Replica:
    def __init__(self, config: WorkerConfig, progress: bool) -> None:
        dummy = config.load_format == "dummy"
        self.folder = resolve_model(config.model, config.revision, weights=not dummy)
        model = read_model_config(self.folder, config.dtype, config.quantization)
        model.check_tp_size(config.tp_size)
        max_model_len = context_length(config, model)
        self.device = choose_device(config)
        make_current(self.device)

        self.group = Group()
        self.followers = Followers(config, self.folder) if config.tp_size > 1 else None
        background = ThreadPoolExecutor(1)
        try:
            digest = background.submit(weights_digest, model, self.folder, dummy)
            self.vocabulary = _read_vocabulary(self.folder, model)
            shard = self._load(config, model, progress)
            self.capacity = shard.capacity
            self.runner = Runner(shard, self.followers, model.vocab_size)
            ends = self._eos_token_ids(model)
            fingerprint = worker_fingerprint(
                digest.result(),
                str(model.dtype),
                shard.kernels.identity(),
                self.vocabulary.digest if self.vocabulary else "",
                ends,
            )
        except BaseException:
            self.end_ranks()
            raise
        finally:
            background.shutdown(wait=False)
        self.info = WorkerInfo(fingerprint, model.vocab_size, max_model_len, ends)

    def close(self) -> None:
        self.end_ranks()
        del self.runner

    def end_ranks(self) -> None:
        if self.followers:
            self.followers.close()
        self.group.abort()

    def _load(self, config: WorkerConfig, model: ModelConfig, progress: bool) -> Shard:
        try:
            if self.followers:
                self._join(self.followers, config)
            return Shard(config, model, self.folder, self.device, self.group, progress)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"The {self.device.type} device ran out of memory while loading; free some, or "
                "lower --gpu-memory-utilization or --max-num-seqs."
            ) from error
        except RuntimeError as error:
            if self.followers and (cause := self.followers.explain()):
                raise StartupError(cause) from error
            raise

    def _join(self, followers: Followers, config: WorkerConfig) -> None:
        followers.await_start()
        own_gpu = self.device.type == "cuda" and not config.share_gpu
        join = partial(join_group, followers.rendezvous, 0, config.tp_size, own_gpu)
        self.group = group = followers.unless_one_dies(join)
        followers.on_failure(lambda error: group.abort())

    def _eos_token_ids(self, model: ModelConfig) -> tuple[int, ...]:
        if self.vocabulary:
            return self.vocabulary.eos_token_ids
        return tuple(end for end in configured_eos_token_ids(self.folder) if end < model.vocab_size)


def _read_vocabulary(folder: Path, model: ModelConfig) -> Vocabulary | None:
    """A model without a tokenizer can still turn ids into ids."""
    if not (folder / "tokenizer.json").exists():
        return None
    return Vocabulary.from_folder(folder, model.vocab_size)
