"""Other servers' flags that have no effect here, each with the reason."""

from replique.errors import Setting
from replique.settings.foreign.flag import harmless

HARMLESS_FLAGS = (
    # Flags that ask for what is done anyway.
    *harmless("--enable-deterministic-inference", "inference is always deterministic."),
    *harmless("--trust-remote-code --code-revision=", "a model's own code is never run."),
    *harmless("--enable-auto-tool-choice", "tool_choice auto is always available."),
    *harmless("--tool-strict-level=", "tool arguments are always enforced."),
    *harmless("--seed= --random-seed=", "each request has a seed of its own."),
    *harmless("--max-logprobs=", "up to 128 are always allowed."),
    *harmless("--chat-template-content-format=", "the template decides the content's form."),
    *harmless("--skip-tokenizer-init", "a tokenizer is used if the model has one."),
    *harmless("--skip-server-warmup", "kernels are always built before serving."),
    *harmless(
        "--sampling-backend= --use-fp64-gumbel --enable-batch-sharded-sampling",
        "there is one sampler, and it is deterministic.",
    ),
    *harmless(
        "--grammar-backend= --guided-decoding-backend= --structured-outputs-config=",
        "there is one grammar compiler.",
    ),
    *harmless("--reasoning-config=", "the reply format knows the markers of reasoning."),
    *harmless(
        "--speculative-config|-sc= --speculative-num-draft-tokens= --speculative-eagle-topk= "
        "--speculative-accept-threshold-single= --speculative-accept-threshold-acc= "
        "--speculative-attention-mode= --speculative-draft-attention-backend= "
        "--speculative-draft-load-format= --speculative-draft-model-quantization= "
        "--speculative-token-map=",
        "only the method, the model and the number of tokens are read; drafts change no output.",
    ),
    # Scheduling and caches.
    *harmless(
        "--enable-chunked-prefill --enable-mixed-chunk",
        "prefill is always chunked and mixed, which changes no bits.",
    ),
    *harmless(
        "--max-prefill-tokens= --max-num-scheduled-tokens= --long-prefill-token-threshold= "
        "--long-prefill-token-threshold-adaptive --max-num-partial-prefills= "
        "--max-long-partial-prefills=",
        Setting("--max-num-batched-tokens"),
        " is the one budget.",
    ),
    *harmless(
        "--schedule-policy= --scheduling-policy=", "requests run by priority, then by arrival."
    ),
    *harmless(
        "--schedule-conservativeness= --swap-space= --preemption-mode= --watermark= "
        "--scheduler-reserve-full-isl",
        "a request that runs out of pages is recomputed.",
    ),
    *harmless(
        "--num-scheduler-steps= --async-scheduling-depth= --max-num-active-seqs= "
        "--prefill-schedule-interval= --enable-prefill-hold --prefill-hold-ttft-weight= "
        "--prefill-hold-max-wait= --cache-aware-admission-window= "
        "--cache-aware-admission-threshold= --performance-mode= --stream-interval=",
        "the scheduler has no such setting, and none could change a reply.",
    ),
    *harmless(
        "--block-size= --page-size= --mamba-block-size= --prefix-match-unit=",
        "the page size is fixed.",
    ),
    *harmless(
        "--disable-hybrid-kv-cache-manager --enable-extensible-kv-cache --use-v2-block-manager "
        "--prefix-caching-hash-algo= --prefix-cache-retention-interval= --mamba-cache-mode= "
        "--enable-mamba-shared-prefix-checkpoint "
        "--kv-sharing-fast-prefill --swa-bounded-replay --enable-cumem-allocator",
        "there is one cache manager, and it changes no bits.",
    ),
    *harmless(
        "--mamba-cache-dtype= --mamba-ssm-cache-dtype= --enable-mamba-cache-stochastic-rounding "
        "--mamba-cache-philox-rounds= --use-replayssm --replayssm-buffer-len=",
        "the precision of recurrent state is fixed.",
    ),
    # Kernels.
    *harmless(
        "--compilation-config|-cc= --optimization-level|-O= -O0 -O1 -O2 -O3 "
        "--enable-torch-compile --ir-op-priority=",
        "torch.compile is not used; ",
        Setting("--enforce-eager"),
        " turns CUDA graphs off.",
    ),
    *harmless(
        "--cuda-graph-max-bs= --max-seq-len-to-capture= --max-cudagraph-capture-size= "
        "--cudagraph-capture-sizes=* --cuda-graph-sizes=*",
        "CUDA graphs follow ",
        Setting("--max-num-seqs"),
        ".",
    ),
    *harmless(
        "--moe-backend= --linear-backend= --mamba-backend= --mamba-prefill-backend= "
        "--mamba-ssu-algorithm= --mamba-config= --gdn-prefill-backend= --kda-prefill-backend= "
        "--kda-decode-backend= --sparse-indexer-topk-backend= --attention-config|-ac= "
        "--kernel-config= --engram-config= --enable-flashinfer-autotune --monokernel "
        "--disable-cascade-attn --additional-config=",
        "each operation has one kernel, whose sums have a fixed order.",
    ),
    *harmless(
        "--disable-flashinfer --disable-flashinfer-sampling", "FlashInfer is off unless chosen."
    ),
    # Several devices.
    *harmless("--disable-custom-all-reduce --enable-p2p-check", "no sum crosses GPUs."),
    *harmless(
        "--enable-expert-parallel|-ep --enable-eplb --eplb-config= --expert-placement-strategy= "
        "--enable-ep-weight-filter --enable-elastic-ep --elastic-ep-max-dp-size= "
        "--all2all-backend= --all2all-timeout-seconds= --enable-dbo --ubatch-size= "
        "--dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule= "
        "--enable-hc-sp",
        Setting("--tp-size"),
        " splits every layer, experts included.",
    ),
    *harmless(
        "--distributed-executor-backend= --nccl-port= --master-addr= --master-port= "
        "--distributed-timeout-seconds= --cpu-distributed-timeout-seconds= "
        "--enable-shm-tensor-arena --enable-nccl-comm-suspend --ray-workers-use-nsight",
        "ranks are local processes.",
    ),
    *harmless(
        "--numa-bind --numa-bind-nodes=* --numa-bind-cpus=*",
        "a worker keeps to the CPUs that it is started on.",
    ),
    # Loading.
    *harmless(
        "--safetensors-load-strategy= --safetensors-prefetch-num-threads= "
        "--safetensors-prefetch-block-size= --shuffle-safetensors-files --ignore-patterns=* "
        "--model-loader-extra-config= --max-parallel-loading-workers= --pt-load-map-location= "
        "--release-weight-page-cache --use-tqdm-on-load --allow-deprecated-quantization",
        "there is one loader, which reads safetensors.",
    ),
    # Images, audio and video.
    *harmless(
        "--language-model-only --limit-mm-per-prompt= --media-io-kwargs= --interleave-mm-strings "
        "--allowed-local-media-path= --allowed-media-domains=* --disable-chunked-mm-input "
        "--mm-processor-kwargs= --mm-processor-cache-gb= --mm-processor-cache-type= "
        "--mm-processor-device= --disable-mm-preprocessor-cache --mm-hasher-algorithm= "
        "--mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-encoder-tp-mode= "
        "--mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= "
        "--mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= "
        "--mm-encoder-fp8-scale-save-every-wrap --mm-tensor-ipc= --mm-tensor-refs-config= "
        "--mm-ipc-gpu-memory-gb= --mm-device-do-normalize --skip-mm-profiling "
        "--video-pruning-rate= --video-pruning-method= --encoder-cache-size= "
        "--trust-request-mm-kwargs --enable-mm-processor-stats",
        "only text is served, and a request with other media is refused.",
    ),
    # The details of a feature whose main flag is refused.
    *harmless(
        "--data-parallel-address|-dpa= --data-parallel-rpc-port|-dpp= "
        "--data-parallel-hybrid-lb|-dph --data-parallel-external-lb|-dpe "
        "--data-parallel-multi-port-external-lb|-dpm "
        "--data-parallel-backend|-dpb= --data-parallel-coordinator-startup-timeout-seconds= "
        "--data-parallel-supervisor-port= --dp-supervisor-probe-interval-s= --dp-sync-interval= "
        "--dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold= "
        "--disable-nccl-for-dp-synchronization --enable-fault-tolerance --fault-tolerance-config=",
        "each replica is a `replique worker`, and `replique gateway` balances them.",
    ),
    *harmless(
        "--dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size= "
        "--cp-kv-cache-interleave-size= --pp-microbatch-min-tokens=",
        "there is no context or pipeline parallelism.",
    ),
    *harmless(
        "--lora-target-modules=* --max-expert-lora-rank= --max-lora-cls-labels= "
        "--enable-lora-embedding-modules --enable-tower-connector-lora --lora-strict-loading "
        "--enable-mixed-moe-lora-format --enable-moe-shared-loras",
        "an adapter is served whole, as its files describe it, or refused.",
    ),
    *harmless(
        "--lora-dtype= --lora-backend= --max-lora-chunk-size= --lora-split-k-reduction= "
        "--fully-sharded-loras --specialize-active-lora",
        "adapters run on one set of kernels, in the model's dtype.",
    ),
    *harmless(
        "--max-cpu-loras= --max-loaded-loras= --lora-eviction-policy= "
        "--enable-lora-overlap-loading --lora-drain-wait-threshold=",
        "an adapter stays loaded until it is unloaded, and goes to the device when it is needed.",
    ),
    *harmless(
        "--offload-backend= --offload-num-in-group= --offload-prefetch-step= --offload-params=* "
        "--cpu-offload-params=* --kv-offloading-backend= --max-num-inflight-kv-loads= "
        "--max-async-kv-loads-per-step=",
        "weights and the KV cache stay on the device.",
    ),
    *harmless(
        "--enable-sleep-mode --enable-memory-saver --enable-weights-cpu-backup "
        "--sleep-mode-backend= --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names=*",
        "a model can always sleep, and keeps all its weights on the host meanwhile.",
    ),
    # The HTTP server, logs and metrics.
    *harmless("--enable-scale-out", "/inference/v1/generate is always served."),
    *harmless(
        "--api-server-count|-asc= --renderer-num-workers= --disable-frontend-multiprocessing",
        "a gateway is one process; start more with `replique gateway`.",
    ),
    *harmless(
        "--enable-metrics --enable-mfu-metrics --kv-cache-metrics --kv-cache-metrics-sample= "
        "--cudagraph-metrics --custom-histogram-buckets= --show-hidden-metrics-for-version= "
        "--enable-server-load-tracking",
        "/metrics is always served, with a fixed set of metrics.",
    ),
    *harmless(
        "--enable-log-requests --log-requests --disable-log-stats --disable-uvicorn-access-log "
        "--disable-access-log-for-endpoints= --enable-log-outputs --enable-log-deltas "
        "--max-log-len= --log-error-stack --aggregate-engine-logging --logging-config= "
        "--enable-logging-iteration-details --jit-monitor-mode= --jit-monitor-verbose "
        "--fail-on-environ-validation",
        "prompts are never logged, and ",
        Setting("--log-level"),
        " sets the rest.",
    ),
    *harmless("--enable-request-id-headers", "every reply has an x-request-id header."),
    *harmless("--disable-fastapi-docs --enable-offline-docs", "no documentation is served."),
    *harmless(
        "--h11-max-incomplete-event-size= --h11-max-header-count=", "h11 is not the HTTP parser."
    ),
)
