"""Tiny model folders whose chat templates work as the big families' do."""

import json
import string

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.checkpoints import write_tokenizer

GRANITE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Header tokens, `is defined`, slices, `trim`, `tojson(indent)`, a date, one call a message.
LLAMA_LIKE = """{{- bos_token }}
{%- if date_string is not defined %}
    {%- set date_string = strftime_now("%d %b %Y") if live_date is defined else "4 May 2020" %}
{%- endif %}
{%- set has_system = messages[0]['role'] == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nDate: ' + date_string + '\\n' }}
{#- Tools come before the system text. #}
{%- if tools is not none %}
    {%- for tool in tools %}
        {{- tool | tojson(indent=4) ~ '\\n' }}
    {%- endfor %}
{%- endif %}
{{- (messages[0].content | trim if has_system else '') + '<|eot_id|>' }}
{%- for turn in messages[1 if has_system else 0:] %}
    {%- if 'tool_calls' in turn %}
        {%- if turn.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}{% endif %}
        {%- set call = turn.tool_calls[0].function %}
        {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n{"name": "' + call.name -}}
        {{- '", "parameters": ' + call.arguments | tojson + '}<|eot_id|>' }}
    {%- else %}
        {%- set role = 'ipython' if turn.role == 'tool' else turn.role %}
        {{- '<|start_header_id|>' + role + '<|end_header_id|>\\n\\n' }}
        {{- turn.content | tojson if role == 'ipython' else turn.content | trim }}<|eot_id|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}
{%- endif %}"""

# Namespaces, reversed slices, string methods, loop controls, `generation`, a thinking switch.
QWEN_LIKE = """{%- if tools %}<|im_start|>system
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
Answer within <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- set search = namespace(last_user=-1) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role != 'user' or turn.content.startswith('<tool_response>') %}
        {%- continue %}
    {%- endif %}
    {%- set search.last_user = messages | length - loop.index %}
    {%- break %}
{%- endfor %}
{%- for turn in messages %}
    {{- '<|im_start|>' + ('user' if turn.role == 'tool' else turn.role) + '\\n' }}
    {%- if turn.role == 'assistant' %}
        {%- generation %}
        {%- set old = loop.index0 < search.last_user %}
        {{- turn.content.split('</think>')[-1].lstrip('\\n') if old else turn.content }}
        {%- for call in turn.tool_calls %}
            {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
        {%- endfor %}
        {%- endgeneration %}
    {%- elif turn.role == 'tool' %}
        {{- '<tool_response>\\n' + turn.content + '\\n</tool_response>' }}
    {%- else %}
        {{- turn.content }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""

# `selectattr`, filtered loops, strict turns, call ids of nine characters, one system message.
MISTRAL_LIKE = """{%- set turns = messages | rejectattr('role', 'equalto', 'system') | list %}
{%- if messages | length - turns | length > (messages[0].role == 'system') | int %}
    {{- raise_exception('one system message, at the start') }}
{%- endif %}
{%- for turn in turns if turn.role != 'tool' and turn.tool_calls is not defined %}
    {%- if (turn.role == 'user') != (loop.index0 is even) %}
        {{- raise_exception('roles must alternate') }}
    {%- endif %}
{%- endfor %}
{%- set last_user = turns | selectattr('role', 'equalto', 'user') | list | last %}
{{- bos_token }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {%- if tools and turn == last_user %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}
        {{- '[INST] ' + turn.content + '[/INST]' }}
    {%- elif turn.tool_calls is defined %}
        {{- '[TOOL_CALLS] [' }}
        {%- for call in turn.tool_calls %}
            {%- if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
            {{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' }}
            {{- ']' + eos_token if loop.last else ', ' }}
        {%- endfor %}
    {%- elif turn.role == 'tool' %}
        {{- '[TOOL_RESULTS] ' + turn.content | string + ' ' + turn.tool_call_id }}
    {%- else %}
        {{- ' ' + turn.content | trim + eos_token }}
    {%- endif %}
{%- endfor %}"""

GRANITE_LIKE = """{%- if tools %}Call with <|tool_call|>: {{ tools | tojson }}{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role + ' ' + turn.content }}<|im_end|>{% endfor %}"""


def write_family(folder, family):
    """Write the text files of "llama", "qwen", "mistral" or "granite"."""
    if family == "mistral":
        return _write_sentencepiece(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if family == "llama":
        headers = ["<|start_header_id|>", "<|end_header_id|>"]
        tokenizer.add_special_tokens([*headers, "<|eot_id|>", "<|python_tag|>"])
    elif family == "qwen":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    else:
        tokenizer.add_special_tokens(["<|tool_call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = {"llama": LLAMA_LIKE, "qwen": QWEN_LIKE, "granite": GRANITE_LIKE}[family]
    (folder / "chat_template.jinja").write_text(template)
    return folder


def _write_sentencepiece(folder):
    """Byte fallback, a space before the first word, and a start token added by a post-processor."""
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*string.ascii_letters, *string.digits, *string.punctuation, *map("".join, merges)]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces = decoders.Replace("▁", " ")
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tags = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
    tokenizer.add_special_tokens(["<unk>", "<s>", *tags])
    tokenizer.add_special_tokens([AddedToken("</s>", normalized=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": [{"name": "default", "template": MISTRAL_LIKE}],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}
