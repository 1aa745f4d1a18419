"""A model in this process, behind the same frontend that the gateway uses."""

import asyncio
import functools
import random
from argparse import Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from replique.core.constraints import Constraint, GrammarSpec
from replique.core.request import GenerationRequest, SamplingParams, TokenEvent, WorkerInfo
from replique.core.vocabulary import TokenizerSource
from replique.engine.no_tokenizer import NoTokenizer
from replique.frontend import Frontend, FrontendConfig
from replique.grammar_service.in_process import InProcessPod
from replique.inference.config import WorkerConfig
from replique.runtime.build_caches import use_build_caches
from replique.settings.flags import build
from replique.settings.model import frontend_config, limits
from replique.text.tokenizer import Tokenizer


class LocalModel:
    """A worker, its masks and its frontend, from the flags' settings. It is a `TokenStream`."""

    def __init__(self, settings: Namespace, random_seed: int | None = None) -> None:
        use_build_caches(private=settings.disable_disk_cache)
        self.config = config = build(WorkerConfig, settings, max_queued_requests=None)
        self.concurrency = 2 * config.max_num_seqs
        """Requests to keep in flight. Twice the batch, so that a freed slot is filled at once."""

        self.folder = config.model_folder(weights=False)
        self.tokenizer_source = TokenizerSource.of(config, self.folder)

        # These bring in torch and the kernels, which must find the build caches already placed.
        # With torch loaded, the tokenizer needs no process of its own.
        from replique.inference.controller import Controller
        from replique.inference.local import LocalStream
        from replique.inference.masks.local import LocalMasks
        from replique.inference.worker import Worker

        # The frontend comes first: a bad template should not wait for the weights.
        self.has_tokenizer = self.tokenizer_source.exists()
        self._seeds = random.SystemRandom() if random_seed is None else random.Random(random_seed)
        self._frontend_config = frontend_config(settings)
        self.frontend = self._new_frontend(self._frontend_config)
        self._last_override: tuple[str, Frontend] | None = None

        pod = functools.partial(InProcessPod, limits=limits(settings))
        self.worker = Worker(config, functools.partial(LocalMasks, pod=pod))
        self._stream = LocalStream(self.worker)
        self.whole_outputs = LocalStream(self.worker, whole=True)
        """Cheaper, for a caller who reads nothing before an output ends."""
        self.controller = Controller(self.worker)

    @property
    def fingerprint(self) -> str:
        return self.frontend.fingerprint(self.worker.info.fingerprint)

    def frontend_for(self, chat_template: str | None) -> Frontend:
        """The frontend, or one that has another template and so another fingerprint."""
        if chat_template is None:
            return self.frontend
        last = self._last_override
        if last is None or last[0] != chat_template:
            config = replace(self._frontend_config, chat_template=str(chat_template))
            last = self._last_override = chat_template, self._new_frontend(config)
        return last[1]

    def info(self) -> WorkerInfo:
        return self._stream.info()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenEvent, None]:
        return self._stream.generate(request)

    async def check_constraints(self, constraints: list[Constraint]) -> None:
        """Raise the `GrammarError` of one that does not compile."""

        async def check(constraint: Constraint) -> None:
            sampling = SamplingParams(max_tokens=1)
            probe = GenerationRequest("probe", [0], sampling, GrammarSpec(constraint))
            async with aclosing(self.generate(probe)) as events:
                await anext(events)

        for start in range(0, len(constraints), self.concurrency):
            await asyncio.gather(*map(check, constraints[start : start + self.concurrency]))

    def close(self) -> None:
        self.worker.close()

    def _new_frontend(self, config: FrontendConfig) -> Frontend:
        source = self.tokenizer_source
        tokenizer = Tokenizer(*source) if self.has_tokenizer else NoTokenizer(source.folder)
        draw_seed = functools.partial(self._seeds.getrandbits, 53)
        return Frontend(self.folder, self, config, tokenizer=tokenizer, draw_seed=draw_seed)
