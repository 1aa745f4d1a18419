"""What a GPU holds after loading, counted on torch's meta device."""

import itertools

import pytest
import torch

from benchmarks.shapes import BLOCK_FP8, GPTQ_INT4, SHAPES, write_shape
from replique.inference.models.compaction import LEAST_BYTES, tensors_of
from replique.inference.models.config import read_model_spec
from replique.inference.models.group import SingleRank
from replique.inference.models.loading import Loader
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.rotary import Rotary
from replique.inference.models.sources import RandomWeights
from replique.inference.models.weights import ExpertProducts

pytest.importorskip("triton")

from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.launch import Chip

META, MIB = torch.device("meta"), 1 << 20
FORMATS = {
    "own": None,
    "int4": GPTQ_INT4 | {"group_size": 64},
    "int8": GPTQ_INT4 | {"bits": 8, "group_size": -1},
    "fp8-blocks": BLOCK_FP8,
    "fp8-tensors": {"quant_method": "fp8", "activation_scheme": "dynamic"},
}
QUICK = {("gpt-oss-120b", "own", 90), ("gemma-4-26b-a4b", "fp8-blocks", 90)}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in itertools.product(SHAPES, FORMATS, (80, 90))
    if case[2] == 90 or "fp8" in case[1]  # No other format is packed by the chip.
]


def reserved_bytes(spec, capability):
    kernels = CudaKernels(META, spec.dtype, chip=Chip("GPU", capability, 100))
    loader = Loader(RandomWeights(spec, META), kernels, SingleRank())

    def size(weight):
        if isinstance(weight, ExpertProducts):
            return len(weight.experts) * size(weight.experts[0])
        if isinstance(weight, Rotary):
            return weight.table(1).nbytes * spec.max_positions
        return sum(each.nbytes for each in tensors_of(loader.load_one(weight)))

    total, waiting, rotaries = 20 * MIB, 0, set()  # The last allocation may take a block of 20.
    for layer in (spec.head, *spec.layers):
        weights = layer.weights().values()
        waiting += sum(size(w) for w in weights if not (isinstance(w, Rotary) and w in rotaries))
        rotaries |= {each for each in weights if isinstance(each, Rotary)}
        if waiting >= LEAST_BYTES:
            total, waiting = total + waiting + -waiting % (2 * MIB), 0
    return total + waiting


@pytest.mark.parametrize(("shape", "form", "capability"), CASES)
def test_loading_loses_at_most_half_a_gib(tmp_path, monkeypatch, shape, form, capability):
    def integers(self, name, shape, lowest, highest, dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    monkeypatch.setattr(RandomTensors, "integers", integers)  # Meta tensors take no generator.
    settings = {"quantization_config": FORMATS[form]} if FORMATS[form] else {}
    spec = read_model_spec(write_shape(shape, tmp_path, **settings))
    lost = reserved_bytes(spec, capability) - spec.weight_bytes(1)
    print(f"{shape}, {form}, sm_{capability}: {lost / 1024 / MIB:.2f} GiB")
    assert 0 < lost <= 512 * MIB
