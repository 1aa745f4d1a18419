"""Fields of vLLM's and SGLang's requests that have no counterpart here.

One that would change the reply is refused, unless it is false, 0 or empty. One that would not is
accepted. tests/api/test_foreign_fields.py lists every field of those requests.
"""

from replique.errors import Message, Setting


def _each(names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


REFUSED = {
    "grammar": "is not a known option; use structured_outputs.grammar",
    "structural_tag": "structural tags are not supported; use tools",
    "guided_decoding": "is not supported; use structured_outputs",
    "extra_body": "is an argument of OpenAI's SDK; send its fields at the top level",
    "stop_sequences": "is not a known option; did you mean stop?",
    # Sampling and stopping.
    **_each("use_beam_search beam_width", "beam search is not supported; sample with n"),
    "allowed_token_ids": "is not supported; use a choice, a regex or logit_bias",
    "bad_words": "is not supported; use logit_bias",
    "stop_regex": "is not supported; use stop strings",
    "repetition_detection": "is not supported; use a penalty or a token limit",
    **_each("watermark watermarking", "watermarks are not supported"),
    **_each(
        "logits_processors custom_logit_processor custom_params vllm_xargs",
        "custom logits processors and their arguments are not supported",
    ),
    **_each(
        "max_thinking_tokens require_reasoning thinking",
        "is not supported; send a chat, with reasoning_effort or thinking_token_budget",
    ),
    # Input.
    **_each(
        "lora_path lora_paths lora_name lora_id lora_request lora adapter_id",
        "name one loaded adapter in model or lora_path, at the top level of the request",
    ),
    **_each(
        "prompt_embeds input_embeds positional_embed_overrides",
        "embeddings as input are not supported; send text or token ids",
    ),
    "image_data": "images are not supported",
    "audio_data": "audio is not supported",
    "video_data": "video is not supported",
    **_each(
        "session_params previous_input_messages",
        "sessions are not supported; send the whole prompt, which is cached",
    ),
    **_each(
        "task decision_layout bidir_prefix_len multi_item_delimiter_indices token_indices_to_pool",
        "is for a kind of model that is not supported",
    ),
    **_each(
        "kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room "
        "bootstrap_pair_key",
        "disaggregated serving is not supported; send the whole request to one gateway",
    ),
    # Output.
    **_each(
        "logprob_token_ids token_ids_logprob token_ids_logprob_rows",
        "is not supported; ask for the likeliest tokens' logprobs",
    ),
    **_each(
        "return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs",
        "is not supported; logprobs come as a list for each token",
    ),
    **_each(
        "return_sampling_mask return_flat_raw_sampling_mask",
        "is not returned here; use /inference/v1/generate, with --return-sampling-mask",
    ),
    "return_entropy": "is not returned; ask for the likeliest tokens' logprobs",
    **_each(
        "return_input_ids_in_sglext return_output_ids_in_sglext",
        "is not supported; use return_token_ids",
    ),
    "return_meta_info": "is not supported; /generate returns meta_info",
    "return_cached_tokens_details": "is not supported; usage has them with --enable-cache-report",
    "return_spec_tokens_details": "is not supported; /metrics counts draft tokens",
    "return_weight_versions": "is not supported; system_fingerprint names the weights",
    **_each(
        "return_hidden_states return_routed_experts return_indexer_topk return_bytes "
        "enable_response_messages",
        "the model's hidden states and other internals are not returned",
    ),
}
"""Each with the reason that its error gives. A request type's own field of that name wins."""

REFUSED_IN_POOLING: dict[str, str | Message] = {
    "chat_template": Message("cannot be set by a request; start with ", Setting("--chat-template")),
    "stream": "is not supported; a score or an embedding comes whole",
    "task": "is for /pooling",
    **_each("documents reasoning_effort", "is not read here; set it in chat_template_kwargs"),
    **_each("input_type prompt_name instruction", "adds no prompt; send it with the text"),
    **_each(
        "embed_overrides embed_override_token_id",
        "embeddings as input are not supported; send text or token ids",
    ),
    **_each("embedding_truncate embedding_max_tokens", "use truncate_prompt_tokens"),
    "embedding_add_special_tokens": "use add_special_tokens",
    "is_cross_encoder_request": "pairs are not supported; join them into one text",
    **_each("late_chunking late_chunking_params", "is not supported; use the task token_embed"),
    **dict.fromkeys(
        ("step_tag_id", "returned_token_ids"),
        Message("is not a request's to set; see ", Setting("--pooler-config")),
    ),
    "return_pooled_hidden_states": Message(
        "is not returned; serve the model with ", Setting("--convert", "embed")
    ),
    "return_prompt_token_ids": "is not supported here; use /tokenize",
}
"""The same for the routes of reward and embedding models."""

REFUSED_EVEN_IF_EMPTY = frozenset({"web_search_options", "max_thinking_tokens"})

HARMLESS = frozenset(
    name
    for names in (
        # Labels, and hints for routers, caches and logs.
        "user safety_identifier metadata request_id rid session_id conversation_id custom_labels",
        "service_tier routing_key routed_dp_rank disagg_prefill_dp_rank decode_tp_size kv_hints",
        "prompt_cache_key prompt_cache_options prompt_cache_retention",
        "log_metrics no_logs external_trace_header received_time http_worker_ipc background",
        # The size of a stream's chunks. No space is ever put between special tokens.
        "stream_interval spaces_between_special_tokens",
        # Settings of something that is refused: beams, hosted tools, extra outputs, media.
        "length_penalty max_tool_calls routed_experts_prompt_start routed_experts_start_len",
        "sampling_logprobs_mode return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64",
        "modalities media_io_kwargs mm_processor_kwargs mm_hashes mm_content_hashes",
        "mm_routing_labels images_config video_config use_audio_in_video doc_split_options",
        "max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch",
        "need_wait_for_mm_inputs num_items_assigned encoder_urls encoder_handoff",
        # vLLM reads the first three only on /render, and SGLang the last only for Kimi K3.
        "mm_payload return_mm_kwargs return_token_offsets include_internal_content",
        # Only a chat has reasoning, and its deltas add up to the same however they are cut.
        "include_reasoning separate_reasoning stream_reasoning",
    )
    for name in names.split()
)
