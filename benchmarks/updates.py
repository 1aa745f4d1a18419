"""What a trainer that shares the device waits for: an update from its tensors, a sleep and a wake.

python benchmarks/updates.py [--shape llama-3.1-8b] [--layers N] [--folder FOLDER] [--json FILE]

The engine starts from a checkpoint of random weights. The last update brings those back as tensors,
and must give the fingerprint and the bits of that start. Nothing else may be using the GPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.shapes import SHAPES, write_shape
from replique import Engine
from replique.inference.models.config import read_model_spec
from replique.inference.models.weights import tensor_shapes

GIB = 2**30


def random_weights(folder: Path, device: str, seed: int) -> Iterator[tuple[str, Tensor]]:
    model, generator = read_model_spec(folder), torch.Generator(device).manual_seed(seed)
    for weight in model.weights:
        for name, shape in tensor_shapes(weight).items():
            mean, deviation = (1, 0.1) if len(shape) == 1 else (0, shape[-1] ** -0.5)
            values = torch.empty(shape, dtype=model.dtype, device=device)
            yield name, values.normal_(mean, deviation, generator=generator)


def write_checkpoint(arguments: argparse.Namespace, folder: Path) -> None:
    write_shape(arguments.shape, folder, layers=arguments.layers, tie_word_embeddings=False)
    for number, (name, values) in enumerate(random_weights(folder, arguments.device, 0)):
        save_file({name: values}, folder / f"model-{number:05}.safetensors")


def used_gib() -> float:
    """By all processes, as the driver counts it: with the CUDA context and the kernels' code."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) / 1024


def seconds(what: str, call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    taken = time.perf_counter() - began
    print(f"{what}: {taken:.2f} s", flush=True)
    return taken


def bits(engine: Engine) -> Any:
    sampling = {"seed": 0, "max_new_tokens": 16, "ignore_eos": True}
    reply = engine.generate(input_ids=[5, 6, 7], sampling_params=sampling, return_logprob=True)
    return reply["meta_info"]["output_token_logprobs"], engine.fingerprint


def update_figures(engine: Engine, folder: Path, device: str, repeats: int) -> dict[str, float]:
    fresh, times = bits(engine), []
    for seed in reversed(range(repeats)):
        tensors = dict(random_weights(folder, device, seed))
        size = sum(each.nbytes for each in tensors.values()) / GIB
        if device == "cuda":
            torch.cuda.synchronize()
        update = partial(engine.update_weights_from_tensor, tensors)
        times.append(seconds(f"An update of {size:.1f} GiB", update))
        tensors.clear()
        if (bits(engine) == fresh) != (seed == 0):
            sys.exit("Only the start's own weights may give its bits, and they must.")
    print("The last gives the fingerprint and the bits of the start from disk.", flush=True)
    return {"first_update_seconds": times[0], "update_seconds": statistics.median(times)}


def sleep_figures(engine: Engine, others_gib: float | None) -> dict[str, float]:
    awake = bits(engine)
    figures = {"sleep_seconds": seconds("Falling asleep", engine.sleep)}
    if others_gib is not None:
        figures["asleep_gib"] = used_gib() - others_gib
        tensors = torch.cuda.memory_reserved() / GIB
        if figures["asleep_gib"] < tensors:
            sys.exit("Another process has freed memory meanwhile; run this with the GPU alone.")
        print(f"Asleep: {figures['asleep_gib']:.2f} GiB, {tensors:.2f} in tensors", flush=True)
    figures["wake_seconds"] = seconds("Waking up", engine.wake_up)
    if bits(engine) != awake:
        sys.exit("The sleep changed a reply.")
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b", help="a dense one")
    parser.add_argument("--layers", type=int, help="fewer layers than the model has")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here, or find it here")
    parser.add_argument("--repeats", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    others_gib = used_gib() if arguments.device == "cuda" else None
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "config.json").exists():
            write_checkpoint(arguments, folder)
        with Engine(folder, device=arguments.device, gpu_memory_utilization=0.5) as engine:
            figures = update_figures(engine, folder, arguments.device, arguments.repeats)
            figures |= sleep_figures(engine, others_gib)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
