"""The contract as a property: a request's bits alone are its bits under any conditions."""

import random
import time
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from replique.core.constraints import GrammarSpec, JsonSchema, Regex
from replique.core.folding import CHUNK
from replique.core.request import GenerationRequest, SamplingParams
from replique.grammar_service.in_process import InProcessPod
from replique.inference.execution.cache import BlockLayout
from replique.inference.masks.local import LocalMasks
from replique.inference.masks.source import MaskUpdate
from replique.inference.models.config import served_spec
from replique.inference.models.mtp import mtp_spec
from replique.inference.worker import Worker
from tests.support.decoding import make_kernels
from tests.support.worker import Caller, generate

GRAMMARS = [
    GrammarSpec(Regex(r"(the same words, [a-z]{2,5}; ){2,4}")),
    GrammarSpec(
        JsonSchema(
            '{"type": "object", "required": ["a long forced key", "n"], "properties":'
            '{"a long forced key": {"type": "string", "maxLength": 6}, "n": {"type": "integer"}}}',
            listed_keys_only=True,
        )
    ),
]
GROWER = 3
"""The request with a short prompt and a long output. Copies of it outgrow a small cache."""


local_masks = partial(LocalMasks, pod=InProcessPod)


class LateMasks(LocalMasks):
    """Holds back every few answers for long enough that their rows sit a step out."""

    calls = 0
    held_polls = 0

    def __init__(self, *arguments):
        super().__init__(*arguments, pod=InProcessPod)

    def advance(self, *arguments):
        self.calls += 1
        if self.calls % 5 == 0:
            self.held_polls = 40
        super().advance(*arguments)

    def poll(self, timeout):
        if not self.held_polls:
            return super().poll(timeout)
        self.held_polls -= 1
        time.sleep(timeout)
        self._wake()
        return MaskUpdate()


def random_requests(rng, info, count, longest_prompt, longest_output, grammars):
    """Requests that share prefixes, repeat themselves, and use every sampling option."""

    def tokens(length):
        return [rng.randrange(3, info.vocab_size) for _ in range(length)]

    stem = tokens(longest_prompt)
    adapters = ["", *(each.name for each in info.control.adapters)]
    requests = []
    for index in range(count):
        shared = stem[: rng.choice([0, longest_prompt // 4, longest_prompt // 2])]
        length = longest_prompt if index == 0 else rng.randint(1, longest_prompt)
        length = 5 if index == GROWER else length
        favoured = tokens(3)
        prompt = (shared + tokens(length))[:length]
        sampling = SamplingParams(
            temperature=rng.choice([0, 0, 0.7, 1.3]),
            top_k=rng.choice([0, 0, 1, 40]),
            top_p=rng.choice([1, 0.9]),
            min_p=rng.choice([0, 0, 0.05]),
            seed=rng.randrange(-(2**63), 2**63),
            choice=rng.randrange(3),
            repetition_penalty=rng.choice([1, 1.1]),
            frequency_penalty=rng.choice([0, 0, 0.2]),
            presence_penalty=rng.choice([0, 0, -0.3]),
            # A few favoured tokens make the output repeat, so that there is something to draft.
            logit_bias=dict.fromkeys(favoured, 30.0) if index % 2 else {},
            max_tokens=rng.randint(longest_output // 4, longest_output // 2),
            logprobs=rng.choice([0, 3]),
            prompt_logprobs=rng.choice([None, None, None, 2]),
        )
        grammar = rng.choice(GRAMMARS) if grammars and index % 3 == 2 else None
        if index % 4 == 1 and not grammar:
            sampling = replace(
                sampling, min_tokens=longest_output // 4, stop_token_ids=(favoured[0],)
            )
        if index == GROWER:
            sampling = replace(sampling, max_tokens=longest_output, ignore_eos=True)
        options = {"priority": index % 3, "adapter": adapters[index % len(adapters)]}
        requests.append(GenerationRequest(f"r{index}", prompt, sampling, grammar, **options))
    return requests


def disturb(rng, request, alone):
    """The same request, perhaps resumed or with a draft, and the reply that it must get."""
    cut = rng.randrange(len(alone.token_ids))
    match rng.randrange(5):
        case 0 if cut:
            rest = {"token_ids": alone.token_ids[cut:], "logprobs": alone.logprobs[cut:]}
            resumed = replace(request, resume_ids=alone.token_ids[:cut])
            return resumed, replace(alone, prompt_logprobs=[], **rest)
        case 1:
            return replace(request, draft_ids=[*alone.token_ids[:cut], 5, 6, 7]), alone
    return request, alone


def run_crowded(worker, rng, requests, replies):
    """Send each request twice, at random moments, among neighbours that get aborted."""
    cases = [
        disturb(rng, replace(request, request_id=f"{request.request_id}-{copy}"), reply)
        for copy in range(2)
        for request, reply in zip(requests, replies, strict=True)
    ]
    rng.shuffle(cases)
    caller = Caller(worker)
    for request, _ in cases:
        doomed = replace(rng.choice(requests), request_id=f"{request.request_id}-doomed")
        caller.submit(request, doomed)
        for _ in range(rng.choice([0, 0, 1, 6])):
            if caller.busy:
                caller.read()
        caller.abort(doomed.request_id)
    caller.finish()
    for request, expected in cases:
        assert caller.replies[request.request_id] == expected, request.request_id


def check_draft_rejected_across_a_chunk(worker, request, alone):
    """Its wrong tokens fill up one of DeltaNet's chunks, which must not reach the state."""
    right = alone.token_ids[: CHUNK - 3 - len(request.prompt_ids)]
    wrong = [alone.token_ids[min(len(right), len(alone.token_ids) - 1)] ^ 1] * 7
    sampling = replace(request.sampling, max_tokens=min(len(alone.token_ids), 2 * CHUNK))
    (reply,) = generate(worker, [replace(request, sampling=sampling, draft_ids=right + wrong)])
    assert reply.logprobs == alone.logprobs[: sampling.max_tokens]


def check_prefill_equals_decode(worker, requests, replies):
    scorings = [
        GenerationRequest(
            request.request_id,
            [*request.prompt_ids, *reply.token_ids],
            SamplingParams(
                max_tokens=0,
                prompt_logprobs=request.sampling.logprobs,
                prompt_logprobs_start=len(request.prompt_ids),
            ),
            cache_salt="not from the cache",
            adapter=request.adapter,
        )
        for request, reply in zip(requests, replies, strict=True)
    ]
    for scored, reply in zip(generate(worker, scorings), replies, strict=True):
        assert scored.prompt_logprobs == reply.logprobs


def cramped_cache(config):
    """A `kv_cache_tokens` in which requests start side by side and then outgrow the pool.

    It is one context, or for a recurrent model six states with two pages for each.
    """
    spec = served_spec(config, Path(config.model))
    specs = spec.cache_specs(1) + (
        mtp_spec(spec).cache_specs(1) if config.proposer == "mtp" else []
    )
    layout = BlockLayout.of(specs, make_kernels(config.device, spec.dtype))
    pages = 5 * layout.state_blocks // layout.tables + 6 * 2
    return max(config.max_model_len, pages * layout.page_size)


def check_invariance(base, variations, seed, count=8, longest_prompt=150, longest_output=24):
    """Compare plain, lone runs with crowded ones under each variation of the `base` config.

    Returns the crowded workers' summed statistics, to show what was exercised.
    """
    rng = random.Random(seed)
    plain = replace(base, prefix_cache=False, cuda_graphs=False, overlap=False, speculation=False)
    with Worker(plain, local_masks, progress=False) as worker:
        fingerprint, grammars = worker.info.fingerprint, worker.masks_available()
        requests = random_requests(
            rng, worker.info, count, longest_prompt, longest_output, grammars
        )
        replies = [generate(worker, [request])[0] for request in requests]
    assert [reply.error for reply in replies] == [None] * count
    assert len({entry.logprob for reply in replies for entry in reply.logprobs}) > 2 * count

    exercised = Counter()
    for variation in variations:
        with Worker(replace(base, **variation), LateMasks, progress=False) as worker:
            assert worker.info.fingerprint == fingerprint, variation
            run_crowded(worker, rng, requests, replies)
            for request, reply in list(zip(requests, replies, strict=True))[:2]:
                assert generate(worker, [request]) == [reply]  # Alone, where it drafts the most.
            copies = [replace(requests[GROWER], request_id=str(n)) for n in range(12)]
            assert generate(worker, copies) == [replies[GROWER]] * 12
            check_draft_rejected_across_a_chunk(worker, requests[GROWER], replies[GROWER])
            check_prefill_equals_decode(worker, requests, replies)
            exercised.update(asdict(worker.stats()))
    return exercised
