"""Requests to the control routes, and for adapters. None of them pauses the worker."""

import json
from functools import partial

from replique.core.adapters import MAX_NAME_LENGTH, MAX_PATH_LENGTH
from replique.frontend.options import MAX_CHOICES
from replique.gateway import control
from tests.limits.http_requests import SHAPES

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_TYPES = {
    LOAD: control.LoadAdapterRequest,
    UNLOAD: control.AdapterRequest,
    "/update_weights_from_disk": control.UpdateRequest,
    "/pause_generation": control.PauseRequest,
    "/resume_memory_occupation": control.TagsRequest,
}


def control_cases(missing):
    """A name, a route and a function from a size to a payload, for each field and shape.

    Paths are below the folder `missing`, so that none names a model or a hub id.
    """
    for route, kind in _TYPES.items():
        for field in sorted(kind.names()):
            for label, shape in (each for shapes in SHAPES.values() for each in shapes.items()):
                yield f"{route} {field}: {label}", route, partial(_payload, missing, field, shape)


def _payload(missing, field, shape, size):
    value = shape(size)
    if value.startswith('"') and field.endswith(("path", "dir")):
        value = json.dumps(f"{missing}/")[:-1] + value[1:]
    others = {"lora_name": "a", "lora_path": str(missing), "model_path": str(missing)}
    others.pop(field, None)
    return f'{json.dumps(others)[:-1]},"{field}":{value}}}'.encode()


def longest_name(number):
    return f"{number}".ljust(MAX_NAME_LENGTH, "😀")


def loading(folder, number):
    path = str(folder) + "/." * ((MAX_PATH_LENGTH - len(str(folder))) // 2)
    return {"lora_name": longest_name(number), "lora_path": path}


def uses_of_adapters(count):
    """A name, a route and a body, for requests that name the first `count` adapters."""
    last = longest_name(count - 1)
    completion = {"prompt": "Hello", "max_tokens": 1, "n": MAX_CHOICES}
    yield "model × n", "/v1/completions", completion | {"model": last}
    yield "lora_path × n", "/v1/completions", completion | {"lora_path": last}
    names = [longest_name(number % count) for number in range(MAX_CHOICES)]
    generation = {"input_ids": [[5]] * MAX_CHOICES, "sampling_params": {"max_new_tokens": 1}}
    yield "lora_path × prompts", "/generate", generation | {"lora_path": names}
