"""Other servers' flags that ask for something missing here, each with the way out."""

from replique.errors import Setting
from replique.settings.foreign.flag import unsupported

UNSUPPORTED_FLAGS = (
    # The model and its files.
    *unsupported(
        "--tokenizer-mode=auto,hf --config-format=auto,hf --model-impl=auto,vllm "
        "--model-weights= --model-class-overrides=",
        "a model is read from transformers' files by our own code; drop it, and use a checkpoint "
        "with config.json and tokenizer.json.",
    ),
    *unsupported(
        "--rope-scaling= --rope-theta= --hf-config-path= --disable-sliding-window",
        "set the values of config.json with ",
        Setting("--hf-overrides"),
        ".",
    ),
    *unsupported("--hf-token=", "set HF_TOKEN."),
    *unsupported(
        "--quantization-config= --ignored-layers=*",
        "weights are not quantised while loading; use a quantised checkpoint.",
    ),
    *unsupported("--default-mm-loras=", "only text is served; name the adapter in each request."),
    # Other kinds of model.
    *unsupported(
        "--enable-flash-late-interaction --io-processor-plugin= "
        "--diffusion-config|-dc= --mm-encoder-only --attention-config.use_non_causal=false",
        "only causal language models are served; keep this model on its present server.",
    ),
    *unsupported(
        "--omni --deploy-config= --model-class-name= --task-type= --num-gpus= --init-timeout= "
        "--stage-init-timeout= --no-async-chunk --cfg-parallel-size= --usp= --ulysses-degree= "
        "--ring= --use-hsdp --hsdp-shard-size= --text-encoder-tp-size= --vae-use-tiling "
        "--vae-parallel-mode= --vae-patch-parallel-size= --diffusion-attention-backend= "
        "--enable-cpu-offload --enable-distributed-layerwise-offload --dlo-resident-layers= "
        "--dlo-no-use-allgather",
        "only text is generated; keep image, audio and video models on vLLM-Omni.",
    ),
    *unsupported("--enable-prompt-embeds --enable-mm-embeds", "send text or token ids."),
    # Memory and devices.
    *unsupported(
        "--calculate-kv-scales",
        "scales taken from a batch would make one reply depend on others; drop it, and the "
        "checkpoint's scales are used, or else 1.",
    ),
    *unsupported(
        "--quantization-param-path=",
        "the KV cache's scales come from the checkpoint; store them there as k_scale and v_scale.",
    ),
    *unsupported("--kv-cache-dtype-skip-layers=*", "every layer's cache has one dtype; drop it."),
    *unsupported(
        "--kv-cache-memory-bytes|--kv-cache-memory= --num-gpu-blocks-override=",
        "give the size in tokens, as ",
        Setting("--kv-cache-tokens"),
        ".",
    ),
    *unsupported(
        "--cpu-offload-gb=0,0.0 --offload-group-size=0 --kv-offloading-size=0",
        "nothing is offloaded to the CPU; raise ",
        Setting("--tp-size"),
        ", or use a quantised checkpoint.",
    ),
    *unsupported(
        "--pipeline-parallel-size|--pp-size|-pp=1 --nnodes|-n=1 --node-rank|-r=0 "
        "--headless --headless-client-handshake-address= "
        "--decode-context-parallel-size|-dcp=1 --prefill-context-parallel-size|-pcp=1",
        "a replica is split by ",
        Setting("--tp-size"),
        ", within one machine.",
    ),
    *unsupported(
        "--data-parallel-size|--dp-size|--dp|-dp=1 --data-parallel-size-local|-dpl=1 "
        "--data-parallel-rank|-dpn=0 --data-parallel-start-rank|-dpr=0",
        "for several replicas, run a `replique worker` for each behind `replique gateway`.",
    ),
    *unsupported("--base-gpu-id=0 --device-ids=*", "choose GPUs with CUDA_VISIBLE_DEVICES."),
    *unsupported(
        "--kv-transfer-config= --kv-events-config= --ec-transfer-config= --ec-events-config= "
        "--ec-manager-config= --tokens-only",
        "each worker does its own prefill and keeps its own cache; put several behind "
        "`replique gateway`, which routes by prefix.",
    ),
    *unsupported(
        "--weight-transfer-config= --model-share-config= --checkpoint-prepare-on-startup",
        "weights are updated from disk, or from tensors in an Engine; drop it.",
    ),
    # Plugins.
    *unsupported(
        "--logits-processors=* --masked-token-ids=* --watermark-config=",
        "there are no logits processors; send a constraint or logit_bias with each request.",
    ),
    *unsupported(
        "--tool-parser-plugin= --tool-call-parser-plugin= --reasoning-parser-plugin= "
        "--reasoning-config.reasoning_start_str= --reasoning-config.reasoning_end_str=",
        "reply formats are built in and chosen from the template; drop it.",
    ),
    *unsupported(
        "--worker-cls=auto --worker-extension-cls= --scheduler-cls= --middleware= "
        "--endpoint-plugin-stop-timeout=",
        "no plugin is loaded; drop it.",
    ),
    *unsupported("--tool-server=", "the server runs no tools; run them in the client."),
    # What a reply holds.
    *unsupported(
        "--structured-outputs-config.disable_any_whitespace=false "
        "--structured-outputs-config.enable_in_reasoning=false",
        "whitespace in JSON is always bounded, and reasoning is never constrained; drop it.",
    ),
    *unsupported("--return-sampling-mask", "only a gateway returns sampling masks; drop it."),
    *unsupported(
        "--enable-return-routed-experts --aux-output-config= "
        "--enable-per-request-metrics --per-request-spec-decode-metrics=none",
        "a reply holds tokens and logprobs, and /metrics has the totals; drop it.",
    ),
    *unsupported("--enable-trace-replay", "score the tokens with prompt_logprobs."),
    *unsupported(
        "--return-tokens-as-token-ids --enable-prompt-token-ids",
        "send return_tokens_as_token_ids or return_token_ids with each request.",
    ),
    *unsupported(
        "--enable-force-include-usage", "send stream_options.include_usage with each request."
    ),
    *unsupported("--exclude-tools-when-tool-choice-none", "leave the tools out of such a request."),
    *unsupported(
        "--trust-request-chat-template --chat-template-config= --reasoning-effort-map= "
        "--response-role=assistant",
        "give a template that does this as ",
        Setting("--chat-template"),
        ".",
    ),
    *unsupported(
        "--fingerprint-mode= --fingerprint-value=",
        "system_fingerprint always covers whatever can change a reply; drop it.",
    ),
    # The HTTP server.
    *unsupported(
        "--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --ssl-cert-reqs=0 --ssl-ciphers= "
        "--enable-ssl-refresh",
        "end HTTPS at a proxy in front of the gateway.",
    ),
    *unsupported(
        "--uds= --root-path= --sse-keep-alive-interval=0 --allow-credentials "
        "--allowed-methods= --allowed-headers=",
        "do this at a proxy in front of the gateway.",
    ),
    *unsupported(
        "--enable-tokenizer-info-endpoint --max-tokenize-tokens= --cohere-format= "
        "--cohere-is-reasoning-model --anthropic-disabled-thinking-effort=",
        "the routes have no such setting; drop it.",
    ),
    *unsupported("--grpc --grpc-port=", "clients are served over HTTP; drop it."),
    *unsupported("--shutdown-timeout=", "use ", Setting("--drain-timeout"), "."),
    *unsupported("--watchdog-config=", "use ", Setting("--stall-timeout"), "."),
    *unsupported(
        "--max-num-queued-reqs= --max-num-queued-tokens=",
        "use ",
        Setting("--max-queued-requests"),
        ".",
    ),
    *unsupported(
        "--otlp-traces-endpoint= --collect-detailed-traces=* --profiler-config= "
        "--enable-layerwise-nvtx-tracing",
        "there is no tracing; use /metrics and the logs.",
    ),
)
