"""Loading one replica of a model: its ranks, its runner and its identity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from replique.core.control import ControlState
from replique.core.request import WorkerInfo
from replique.core.vocabulary import TokenizerSource, Vocabulary
from replique.errors import RequestError, Setting, StartupError, UnavailableError
from replique.inference.adapters import AdapterReader, describe
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import ReadWeights
from replique.inference.execution.context import context_length
from replique.inference.execution.device import choose_device, make_current
from replique.inference.execution.group import Group, join_group
from replique.inference.execution.pooling import PoolingRunner
from replique.inference.execution.ranks import Followers
from replique.inference.execution.runner import Runner
from replique.inference.execution.shard import Shard
from replique.inference.fingerprint import worker_fingerprint
from replique.inference.models.config import served_spec
from replique.inference.models.digest import model_digest
from replique.inference.models.draft import check_drafting
from replique.inference.models.formats.detection import check_tensor_names
from replique.inference.models.formats.kv_cache import warn_of_unused_scales
from replique.inference.models.manifest import Manifest
from replique.inference.models.overrides import warn_of_unknown_overrides
from replique.inference.models.sentence_transformers import warn_of_default_prompt
from replique.inference.models.spec import ModelSpec
from replique.inference.updates import Update, UpdateReader
from replique.runtime.versions import require_tested


class Replica:
    def __init__(self, config: WorkerConfig, progress: bool) -> None:
        dummy = config.load_format == "dummy"
        # All that can be refused is refused before the weights are downloaded.
        self.folder = config.model_folder(weights=False)
        self.tokenizer_source = TokenizerSource.of(config, self.folder)
        model = served_spec(config, self.folder)
        warn_of_unknown_overrides(self.folder, config.hf_overrides)
        if model.pooler:
            warn_of_default_prompt(self.folder)
        model.check_tp_size(config.tp_size)
        context_length(config, model)
        check_drafting(config, model, self.tokenizer_source)
        self.device = choose_device(config)
        if config.tp_size > 1:
            require_tested("torch")
        self.adapter_reader = AdapterReader(config, model)
        self.adapters = self.adapter_reader.read_at_start()
        self.vocabulary = _read_vocabulary(self.tokenizer_source, model)
        if not dummy:
            check_index = partial(check_tensor_names, model)
            self.folder = config.model_folder(weights=True, check_index=check_index)
            # A config that names no dtype leaves it to the weights.
            if (stored := served_spec(config, self.folder)) != model:
                model = stored
                self.adapter_reader = AdapterReader(config, model)
                self.adapters = self.adapter_reader.read_at_start()
        make_current(self.device)

        self.model = model
        self.group = Group()
        self.shard: Shard | None = None
        self.followers = Followers(config, self.folder) if config.tp_size > 1 else None
        self.updates = UpdateReader(config, model, self.folder)
        background = ThreadPoolExecutor(1)
        try:
            manifest = background.submit(Manifest.read, model, self.folder, dummy)
            self.shard = shard = self._load(config, model, progress)
            self.capacity = shard.capacity
            runner = PoolingRunner if model.pooler else Runner
            self.runner = runner(shard, self.followers, model.vocab_size)
            ends = self._eos_token_ids(model)
            self.manifest = manifest.result()
            warn_of_unused_scales(config.kv_cache_dtype, self.manifest.tensors)
            self.digest = model_digest(model, self.manifest)
            self._fingerprint = partial(
                worker_fingerprint,
                dtype=str(model.dtype),
                kernels=shard.kernels.identity(),
                vocabulary=self.vocabulary.digest if self.vocabulary else "",
                ends=ends,
            )
        except BaseException:
            self.end_ranks()
            raise
        finally:
            background.shutdown(wait=False)
        self.info = WorkerInfo(
            self._fingerprint(self.digest),
            model.vocab_size,
            shard.max_model_len,
            ends,
            model.pooler,
            dtype=str(model.dtype),
            tp_size=config.tp_size,
            control=ControlState(adapters=describe(self.adapters)),
            max_lora_rank=config.max_lora_rank if config.enable_lora else 0,
            max_loras=self.capacity.adapters,
        )

    def change_weights(self, update: Update, state: ControlState) -> None:
        """Between steps. After a `RequestError` nothing has changed, and any other is fatal."""
        command, tensors = update.command, update.tensors
        # Tensors have been checked. All that can still fail is a GPU's memory.
        may_fail = isinstance(command, ReadWeights) or self.device.type == "cuda"
        if may_fail and (refusal := self.runner.control(replace(command, trial=True), tensors)):
            raise RequestError(update.field_name, refusal)
        if update.files_have_changed():
            raise RequestError(
                update.field_name, "is still being written; send it once it is whole"
            )
        self.runner.control(command, tensors)
        if update.files_have_changed():
            raise UnavailableError("The files of an update changed while they were loaded.")
        self.manifest, self.digest = update.manifest, update.digest
        self.info = replace(self.info, fingerprint=self._fingerprint(self.digest), control=state)

    def abort(self) -> None:
        """Release a step that waits for another rank. Safe from any thread."""
        if self.shard:
            self.shard.release_graphs()
        self.group.close()

    def end_ranks(self) -> None:
        if self.followers:
            self.followers.kill()
        self.abort()
        if self.followers:
            self.followers.remove_rendezvous()

    def close(self) -> None:
        self.end_ranks()
        self.shard, self.adapters = None, {}
        del self.runner

    def _load(self, config: WorkerConfig, model: ModelSpec, progress: bool) -> Shard:
        try:
            if self.followers:
                self._join(self.followers, config)
            return Shard(config, model, self.folder, self.device, self.group, progress)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"The {self.device.type} device ran out of memory while loading; free some, or "
                "lower ",
                Setting("--gpu-memory-utilization"),
                " or ",
                Setting("--max-num-seqs"),
                ".",
            ) from error
        except RuntimeError as error:
            if self.followers and (cause := self.followers.cause_of_failure()):
                raise StartupError(cause) from error
            raise

    def _join(self, followers: Followers, config: WorkerConfig) -> None:
        followers.await_start()
        own_gpu = self.device.type == "cuda" and not config.share_gpu
        join = partial(join_group, followers.rendezvous, 0, config.tp_size, own_gpu)
        self.group = followers.unless_one_dies(join)
        followers.on_failure(lambda error: self.abort())

    def _eos_token_ids(self, model: ModelSpec) -> tuple[int, ...]:
        if self.vocabulary:
            return self.vocabulary.eos_token_ids
        ends = self.tokenizer_source.model_eos_token_ids
        return tuple(end for end in ends if end < model.vocab_size)


def _read_vocabulary(source: TokenizerSource, model: ModelSpec) -> Vocabulary | None:
    """A model without a tokenizer can still turn ids into ids."""
    if not source.exists():
        return None
    return Vocabulary.from_folder(source.folder, model.vocab_size, source.model_eos_token_ids)
