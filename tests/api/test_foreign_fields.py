"""Every field of vLLM 0.36's and SGLang 1.0.1's requests is honoured, harmless or refused by name.

The names are those of their request types: the OpenAI routes', /tokenize's and /detokenize's,
`StreamOptions`, vLLM's `StructuredOutputsParams`, and SGLang's `GenerateReqInput` and
`SamplingParams`.
"""

import pytest

from replique.api.exchange import Exchange
from replique.api.routes import Api
from replique.errors import RequestError
from replique.frontend.foreign import HARMLESS, REFUSED, REFUSED_EVEN_IF_EMPTY
from tests.support.scripted import scripted_frontend
from tests.support.templates import say

OPENAI = """
    bootstrap_host bootstrap_port bootstrap_room cache_salt disagg_prefill_dp_rank
    ec_transfer_params extra_key frequency_penalty ignore_eos include_stop_str_in_output
    kv_transfer_params logit_bias min_p min_tokens mm_payload mm_processor_kwargs model
    presence_penalty priority repetition_penalty request_id return_mm_kwargs routed_dp_rank seed
    session_id skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream
    structured_outputs temperature thinking_token_budget top_k top_p user vllm_xargs watermarking
"""
CHOICES = """
    add_special_tokens allowed_token_ids bad_words custom_logit_processor custom_params ebnf echo
    images_config length_penalty logprob_token_ids logprobs lora_path max_tokens n no_stop_trim
    prompt_logprobs regex repetition_detection response_format return_cached_tokens_details
    return_hidden_states return_routed_experts return_spec_tokens_details return_token_ids
    return_token_offsets return_tokens_as_token_ids return_weight_versions rid
    routed_experts_prompt_start routed_experts_start_len session_params stop_regex stream_interval
    stream_options truncate_prompt_tokens truncation_side use_beam_search watermark
"""
CHAT = """
    add_generation_prompt chat_template chat_template_kwargs continue_final_message
    doc_split_options documents include_reasoning input_ids max_completion_tokens max_dynamic_patch
    media_io_kwargs messages min_dynamic_patch parallel_tool_calls reasoning_effort
    return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
    return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64 return_input_ids_in_sglext
    return_meta_info return_output_ids_in_sglext return_prompt_text return_prompt_token_ids
    return_sampling_mask sampling_logprobs_mode separate_reasoning stream_reasoning task thinking
    tool_choice tools top_logprobs use_audio_in_video video_config
"""
COMPLETIONS = """
    best_of custom_labels json_schema prompt prompt_embeds suffix
"""
RESPONSES = """
    background chat_template_kwargs enable_response_messages include include_reasoning input
    instructions max_output_tokens max_tool_calls media_io_kwargs metadata parallel_tool_calls
    previous_input_messages previous_response_id prompt prompt_cache_key prompt_cache_options
    prompt_cache_retention reasoning safety_identifier service_tier store text tool_choice tools
    top_logprobs truncation
"""
TOKENIZE = """
    add_generation_prompt add_special_tokens chat_template chat_template_kwargs
    continue_final_message documents media_io_kwargs messages mm_processor_kwargs model prompt
    reasoning_effort response_format return_token_strs tool_choice tools
"""
DETOKENIZE = """
    model skip_special_tokens tokens
"""
STREAM_OPTIONS = """
    continuous_usage_stats include_internal_content include_usage
"""
STRUCTURED_OUTPUTS = """
    choice disable_additional_properties disable_any_whitespace grammar json json_object regex
    structural_tag whitespace_pattern
"""
GENERATE = """
    audio_data background bidir_prefix_len bootstrap_host bootstrap_pair_key bootstrap_port
    bootstrap_room cache_salt conversation_id custom_labels custom_logit_processor decision_layout
    decode_tp_size disagg_prefill_dp_rank encoder_handoff encoder_urls external_trace_header
    extra_key http_worker_ipc image_data image_max_dynamic_patch images_config input_embeds
    input_ids kv_hints log_metrics logprob_start_len lora_id lora_path max_dynamic_patch
    max_thinking_tokens min_dynamic_patch mm_content_hashes mm_hashes mm_processor_kwargs
    mm_routing_labels modalities multi_item_delimiter_indices need_wait_for_mm_inputs no_logs
    num_items_assigned positional_embed_overrides priority received_time require_reasoning
    return_bytes return_entropy return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
    return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
    return_hidden_states return_indexer_topk return_logprob return_prompt_token_ids
    return_routed_experts return_sampling_mask return_text_in_logprobs rid routed_dp_rank
    routed_experts_start_len routing_key sampling_logprobs_mode sampling_params session_id
    session_params stream text token_ids_logprob token_ids_logprob_rows token_indices_to_pool
    top_logprobs_num use_audio_in_video video_config video_data video_max_dynamic_patch watermark
"""
SAMPLING_PARAMS = """
    beam_width custom_params ebnf ebnf_full_assistant frequency_penalty ignore_eos is_normalized
    json_schema logit_bias max_new_tokens min_new_tokens min_p n no_stop_trim presence_penalty regex
    repetition_penalty sampling_seed skip_special_tokens spaces_between_special_tokens stop
    stop_regex stop_regex_max_len stop_regex_strs stop_str_max_len stop_strs stop_token_ids
    stream_interval structural_tag temperature top_k top_p watermark
"""

MESSAGES = {"messages": [say("user", "Hi")]}
REQUESTS = {
    "/v1/chat/completions": {**MESSAGES, "seed": 1},
    "/v1/completions": {"prompt": "Hi", "seed": 1},
    "/v1/responses": {"input": "Hi", "seed": 1},
    "/tokenize": MESSAGES,
    "/detokenize": {"tokens": [5]},
    "/generate": {"text": "Hi", "sampling_params": {"sampling_seed": 1}},
}
PLACES = [
    ("/v1/chat/completions", "", OPENAI + CHOICES + CHAT),
    ("/v1/chat/completions", "stream_options", STREAM_OPTIONS),
    ("/v1/chat/completions", "structured_outputs", STRUCTURED_OUTPUTS),
    ("/v1/completions", "", OPENAI + CHOICES + COMPLETIONS),
    ("/v1/responses", "", OPENAI + RESPONSES),
    ("/tokenize", "", TOKENIZE),
    ("/detokenize", "", DETOKENIZE),
    ("/generate", "", GENERATE),
    ("/generate", "sampling_params", SAMPLING_PARAMS),
]
NO_PART_OF_THE_PROMPT = ("/tokenize", "response_format")
NONSENSE = [[{"a": 1}]]
"""No field takes this, so only a field that is never read lets it pass."""


def outcome(route, within="", **fields):
    """What the workers would be asked, the answer if they are not needed, or the refusal."""
    body = REQUESTS[route]
    body = body | ({within: body.get(within, {}) | fields} if within else fields)
    try:
        prepared = Api(scripted_frontend()).prepare(route, body)
    except RequestError as error:
        return error
    if isinstance(prepared, Exchange):
        return [completion.next_request("") for completion in prepared.completions]
    return prepared


@pytest.mark.parametrize(
    ("route", "within", "names"), PLACES, ids=[f"{route} {within}" for route, within, _ in PLACES]
)
def test_no_field_is_ignored_unless_it_is_known_to_be_harmless(route, within, names):
    usual, faults = outcome(route), {}
    assert not isinstance(usual, RequestError)
    for name in names.split():
        got = outcome(route, within, **{name: NONSENSE})
        if isinstance(got, RequestError):
            named = got.field.startswith(f"{within}.{name}".lstrip("."))
            if not named or "did you mean" in got.reason:
                faults[name] = str(got)
        elif got != usual or not (name in HARMLESS or (route, name) == NO_PART_OF_THE_PROMPT):
            faults[name] = "is ignored"
    assert faults == {}


@pytest.mark.parametrize(
    ("route", "within"), [("/v1/completions", ""), ("/generate", "sampling_params")]
)
def test_what_is_refused_is_accepted_when_it_asks_for_nothing(route, within):
    for nothing in (None, False, 0, []):
        fields = dict.fromkeys(REFUSED.keys() - REFUSED_EVEN_IF_EMPTY, nothing)
        assert outcome(route, within, **fields) == outcome(route)


@pytest.mark.parametrize("name", ["lora_name", "lora_paths", "lora", "adapter_id"])
def test_an_adapter_under_another_name_is_not_taken_for_none(name):
    assert "in model or lora_path" in outcome("/v1/completions", **{name: "sql"}).reason


def test_sglangs_cache_keys_keep_prefixes_apart():
    assert outcome("/v1/completions", extra_key="a")[0].cache_salt == "a"
    requests = outcome("/generate", text=["Hi", "Hi"], cache_salt=["a", "b"])
    assert [request.cache_salt for request in requests] == ["a", "b"]


def test_the_prompt_is_returned_on_request(http, stream):
    asked = {"return_prompt_text": True, "return_prompt_token_ids": True}
    reply = http.post("/v1/chat/completions", json=MESSAGES | asked).json()
    assert reply["prompt_text"].endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert reply["choices"][0]["prompt_token_ids"] == stream.requests[0].prompt_ids
    reply = http.post("/generate", json={"input_ids": [5], "return_prompt_token_ids": True}).json()
    assert reply["prompt_token_ids"] == [5]
