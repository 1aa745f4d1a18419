"""What an update does to weights in a GPU's layout, which packing gives without a GPU."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from replique.errors import StartupError
from replique.inference.models.compaction import tensors_of
from replique.inference.models.config import read_model_spec
from replique.inference.models.loading import load_decoder
from replique.inference.models.manifest import Manifest, ManifestEditor
from replique.inference.models.offloading import Offloader
from replique.inference.models.updating import Updater
from tests.support.checkpoints import ARCHITECTURES, write_checkpoint
from tests.support.decoding import load, logits_of, random_tokens
from tests.support.quantized import write_quantized_checkpoint
from tests.support.saved import GEMMA4_EXPERTS, GPT_OSS, SMALL_GEMMA4, save_checkpoint
from tests.support.updates import save_beside, trained


def load_in_gpu_layout(folder, rank=0, size=1):
    pytest.importorskip("triton")
    from replique.kernels.cuda.backend import CudaKernels
    from replique.kernels.cuda.launch import Chip

    spec, group = read_model_spec(folder), SimpleNamespace(rank=rank, size=size)
    kernels = CudaKernels(torch.device("cpu"), spec.dtype, chip=Chip("none", 90, 4))
    return load_decoder(spec, folder, kernels, group, max_model_len=64, progress=False)


def packed(decoder):
    layers = (decoder.head_weights, *decoder.layer_weights)
    return tensors_of(tuple(weight for layer in layers for weight in layer.values()))


def assert_same(decoder, other):
    assert all(a.equal(b) for a, b in zip(packed(decoder), packed(other), strict=True))


def update_one_by_one(decoder, folder, in_place):
    """In reverse, so that a weight is read back both before and after its neighbour changed."""
    updater, names = Updater(decoder, in_place), decoder.spec.tensor_names
    for name, tensor in reversed(load_file(folder / "model.safetensors").items()):
        given = {names.canonical(name): tensor}
        updater.from_tensors(given, given.get, tied=False, trial=False)


def pair(folder, architecture, **settings):
    return [write_checkpoint(folder / str(n), architecture, seed=n, **settings) for n in (0, 1)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_change_where_they_lie(tmp_path, architecture):
    first, second = pair(tmp_path, architecture)
    decoder = load_in_gpu_layout(first, rank=1, size=2)
    addresses = [tensor.data_ptr() for tensor in packed(decoder)]
    update_one_by_one(decoder, second, in_place=True)
    assert_same(decoder, load_in_gpu_layout(second, rank=1, size=2))
    Updater(decoder, in_place=True).from_folder(first, trial=False)
    Updater(decoder, in_place=True).from_folder(second, trial=True)
    assert_same(decoder, load_in_gpu_layout(first, rank=1, size=2))
    assert [tensor.data_ptr() for tensor in packed(decoder)] == addresses


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt_oss", GPT_OSS), ("gemma4_text", SMALL_GEMMA4), ("gemma4_text", GEMMA4_EXPERTS)],
    ids=["gpt-oss", "small Gemma 4", "Gemma 4 with experts"],
)
def test_a_trainers_tensors_give_the_weights_and_digest_of_its_folder(
    tmp_path, model_type, settings
):
    first = save_checkpoint(tmp_path / "first", model_type, **settings)
    model, decoder = trained(first), load_in_gpu_layout(first, rank=1, size=2)
    second, spec = save_beside(model, first, tmp_path / "second"), decoder.spec
    edit = ManifestEditor(spec).edit(
        Manifest.read(spec, first), list(model.state_dict().items()), ""
    )
    assert edit.manifest.digest() == Manifest.read(spec, second).digest()
    updater = Updater(decoder, in_place=True)
    for name in edit.tensors:
        updater.from_tensors([name], edit.tensors.get, edit.tied, trial=False)
    assert_same(decoder, load_in_gpu_layout(second, rank=1, size=2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_cpus_panels_are_read_back_whatever_their_padding(tmp_path, dtype):
    sizes = {"intermediate_size": 203, "vocab_size": 515, "mlp_bias": True, "attention_bias": True}
    first, second = pair(tmp_path, "llama", dtype=dtype, **sizes)
    decoder, tokens = load(first), random_tokens(5)
    update_one_by_one(decoder, second, in_place=False)
    assert logits_of(decoder, tokens).equal(logits_of(load(second), tokens))


def test_a_quantised_checkpoint_must_have_the_served_layout(tmp_path):
    first = write_quantized_checkpoint(tmp_path / "first")
    other = write_quantized_checkpoint(tmp_path / "other", sym=True, labels={"sym": False})
    mixed = write_quantized_checkpoint(tmp_path / "mixed", layers={"1.mlp.down_proj": {"bits": 8}})
    decoder = load_in_gpu_layout(first)
    updater = Updater(decoder, in_place=True)
    with pytest.raises(StartupError, match=r"layers.1.mlp.down_proj.weight is tied or quantised"):
        updater.from_folder(mixed, trial=True)
    updater.from_folder(other, trial=False)
    assert_same(decoder, load_in_gpu_layout(other))


def test_offloaded_weights_hold_no_memory_and_come_back(tiny_model):
    decoder = load_in_gpu_layout(tiny_model)
    for tensor in packed(decoder):
        tensor.data = tensor.clone()  # Memory that NumPy owns cannot be resized, as a GPU's can.
    offloader = Offloader(decoder)
    for _ in range(2):
        offloader.offload()
    assert {tensor.untyped_storage().nbytes() for tensor in packed(decoder)} == {0}
    for _ in range(2):
        offloader.restore()
    assert_same(decoder, load_in_gpu_layout(tiny_model))
