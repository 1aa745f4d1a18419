"""vLLM's and SGLang's flags that have no counterpart here.

One that would change nothing is accepted, with a line that says why. One that asks for something
we lack is refused, since ignoring it would serve something other than what was asked for.
"""

from dataclasses import dataclass

from replique.errors import Message, Setting


@dataclass(frozen=True, slots=True)
class ForeignFlag:
    names: str
    reason: str | Message
    takes_value: bool = False
    harmless_values: tuple[str, ...] | None = None
    """None accepts the flag with any value."""

    def is_harmless(self, value: str) -> bool:
        return self.harmless_values is None or value in self.harmless_values


def _switch(names: str, reason: str | Message) -> ForeignFlag:
    return ForeignFlag(names, reason)


def _option(names: str, reason: str | Message) -> ForeignFlag:
    return ForeignFlag(names, reason, takes_value=True)


def _only(names: str, reason: str | Message, *harmless_values: str) -> ForeignFlag:
    return ForeignFlag(names, reason, takes_value=True, harmless_values=harmless_values)


def _lacking(names: str, reason: str | Message) -> ForeignFlag:
    return ForeignFlag(names, reason, harmless_values=())


FOREIGN_FLAGS = (
    _switch("--enable-deterministic-inference", "inference is always deterministic."),
    _switch("--trust-remote-code --no-trust-remote-code", "a model's own code is never run."),
    _switch("--enable-auto-tool-choice", "tool_choice auto is always available."),
    _option("--sampling-backend", "there is one sampler, and it is deterministic."),
    _option(
        "--grammar-backend --guided-decoding-backend --structured-outputs-config.backend",
        "there is one grammar compiler.",
    ),
    _option("--seed --random-seed", "each request has a seed of its own."),
    _switch(
        "--enable-chunked-prefill --enable-mixed-chunk", "prefill is always chunked and mixed."
    ),
    _switch("--no-enable-chunked-prefill", "chunking changes no bits, so it is always on."),
    _switch("--enable-metrics", "/metrics is always served."),
    _switch(
        "--disable-log-requests --no-enable-log-requests --enable-log-requests --log-requests "
        "--disable-log-stats --disable-uvicorn-access-log",
        Message("prompts are never logged, and ", Setting("--log-level"), " sets the rest."),
    ),
    _switch("--disable-custom-all-reduce --enable-p2p-check", "no sum crosses GPUs."),
    _switch("--enable-torch-compile", "the kernels are written by hand."),
    _switch(
        "--disable-flashinfer --disable-flashinfer-sampling", "FlashInfer is off unless chosen."
    ),
    _switch("--skip-server-warmup", "kernels are always built before serving."),
    _option("--swap-space", "a preempted request is recomputed."),
    _option("--block-size --page-size", "the page size is fixed."),
    _option(
        "--cuda-graph-max-bs --max-seq-len-to-capture",
        Message("graphs follow ", Setting("--max-num-seqs"), "."),
    ),
    _option(
        "--max-prefill-tokens", Message(Setting("--max-num-batched-tokens"), " is the one budget.")
    ),
    _option("--schedule-policy --scheduling-policy", "requests run in order of arrival."),
    _option("--schedule-conservativeness", "a request that runs out of pages is recomputed."),
    _option("--distributed-executor-backend --nccl-port", "ranks are local processes."),
    _option("--max-logprobs", "up to 128 are always allowed."),
    _only("--tokenizer-mode", "tokenizer.json is always used.", "auto", "hf"),
    _only("--kv-cache-dtype", "the KV cache has the model's dtype.", "auto"),
    _only("--cpu-offload-gb", "weights stay on the device.", "0"),
    _only(
        "--pipeline-parallel-size --pp-size --nnodes",
        Message("a replica is split by ", Setting("--tp-size"), ", within one machine."),
        "1",
    ),
    _only(
        "--data-parallel-size --dp-size --dp",
        "for several replicas, run a `replique worker` for each behind `replique gateway`.",
        "1",
    ),
    _only("--tokenizer --tokenizer-path", "put tokenizer.json in the model's folder."),
    _only("--download-dir", "set HF_HOME to place downloads."),
    _only("--reasoning-parser", "reasoning stays in the reply's content."),
    _only(
        "--speculative-config --speculative-algorithm",
        "there are no draft models; speculation without one is on by default.",
    ),
    _only("--ssl-keyfile --ssl-certfile", "end HTTPS at a proxy in front of the gateway."),
    _only("--lora-modules --lora-paths", "merge the adapter into the weights."),
    _lacking("--enable-lora", "merge the adapter into the weights."),
    _lacking("--is-embedding", "only text generation is served."),
)
