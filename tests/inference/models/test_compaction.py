import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from replique.inference.models.compaction import Compactor
from replique.kernels.cuda import weights
from replique.kernels.linear import Activation, Epilogue
from tests.support.decoding import make_kernels
from tests.support.kernels import Inputs


@pytest.mark.parametrize("kind", ["dense", "int4", "fp8", "fp8 widened"])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_packed_weight_moves_to_one_allocation_and_frees_its_own(monkeypatch, kind, parts):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    inputs, cpu = Inputs(make_kernels("cpu", torch.bfloat16)), torch.device("cpu")
    if "fp8" in kind:
        weight = inputs.fp8_weight(256, 256, 128, bias=True)
    else:
        weight = inputs.weight(256, 256, 4 if kind == "int4" else None, 128, bias=True)
    epilogue = Epilogue(Activation() if parts == 2 else None)
    matrix = weights.pack([weight] * parts, epilogue, cpu, fp8_cores=kind == "fp8")
    del weight
    tensors = [each for each in vars(matrix).values() if isinstance(each, torch.Tensor)]
    copies = [each.clone() for each in tensors]
    before = [StorageWeakRef(each.untyped_storage()) for each in tensors]

    compactor = Compactor(cpu)
    compactor.add([matrix])
    compactor.flush()
    assert all(map(torch.equal, tensors, copies))
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == 1
    assert all(each.expired() for each in before)
