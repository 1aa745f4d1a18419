"""The flags of LoRA adapters, with their aliases in vLLM and SGLang."""

from argparse import ArgumentTypeError

from replique.inference.config import WorkerConfig
from replique.settings.flags import Flag, count, json_object

_DEFAULTS = WorkerConfig(model="")
_NAME_AND_PATH = (("name", "path"), ("lora_name", "lora_path"))
"""The keys in vLLM's JSON, and in SGLang's. Their other keys change no reply."""


def _paths_by_name(text: str) -> dict[str, str]:
    if text.lstrip().startswith(("{", "[")):
        given = json_object(text)
        keys = next((keys for keys in _NAME_AND_PATH if given.keys() >= set(keys)), None)
        pairs = [(given[keys[0]], given[keys[1]])] if keys else list(given.items())
    else:
        name, equals, path = text.partition("=")
        pairs = [(name, path if equals else name)]
    if not all(each and isinstance(each, str) for pair in pairs for each in pair):
        raise ArgumentTypeError(f"takes NAME=PATH, or JSON with a name and a path; got {text:.80}")
    return dict(pairs)


ADAPTER_FLAGS = (
    Flag("--enable-lora", "Serve LoRA adapters beside the model.", parse=None, default=False),
    Flag(
        "--lora-modules --lora-paths",
        "Adapters to load at the start, each as NAME=PATH. It implies --enable-lora.",
        _paths_by_name,
        many=True,
        keyed=True,
    ),
    Flag("--max-lora-rank", "The highest rank of an adapter.", count, _DEFAULTS.max_lora_rank),
    Flag(
        "--max-loras --max-loras-per-batch --max-device-loras",
        "The most adapters in one batch. Requests for others wait their turn.",
        count,
        _DEFAULTS.max_loras,
    ),
)
