"""`--hf-overrides` gives the model that an edited config.json would."""

import json

import pytest

from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.digest import canonical
from replique.inference.models.overrides import apply_overrides, warn_of_unknown_overrides
from tests.support.checkpoints import tiny_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD_NAMES = {"rope_theta": 5e5, "rope_scaling": LINEAR}
NEW_NAMES = {"rope_parameters": LINEAR | {"rope_theta": 5e5}}


@pytest.fixture
def read(tmp_path):
    def read(stored, overrides=None):
        config = {key: value for key, value in tiny_config("llama").items() if "rope" not in key}
        (tmp_path / "config.json").write_text(json.dumps(config | stored))
        spec = read_model_spec(tmp_path, overrides=overrides)
        return canonical(spec.layers), spec.max_positions, spec.dtype

    return read


@pytest.mark.parametrize("stored", [OLD_NAMES, NEW_NAMES])
@pytest.mark.parametrize(
    ("overrides", "parameters"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_scaling": YARN, "rope_theta": 1e6}, YARN | {"rope_theta": 1e6}),
        ({"rope_theta": 1e6}, LINEAR | {"rope_theta": 1e6}),
        ({"rope_parameters": {"factor": 3.0}}, LINEAR | {"factor": 3.0, "rope_theta": 5e5}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}),
    ],
)
def test_rope_is_overridden_under_either_set_of_names(read, stored, overrides, parameters):
    assert read(stored, overrides) == read({"rope_parameters": parameters}) != read(stored)


def test_dtype_is_overridden_under_its_old_name(read):
    assert read({"dtype": "float32"}, {"torch_dtype": "float16"}) == read({"dtype": "float16"})


def test_nested_config_is_updated_and_any_other_value_replaced():
    stored = {"text_config": {"a": 1, "b": 2}, "quantization_config": {"a": 1, "b": 2}}
    assert apply_overrides(stored, {key: {"b": 3} for key in stored}) == {
        "text_config": {"a": 1, "b": 3},
        "quantization_config": {"b": 3},
    }


@pytest.fixture
def wrapped(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config = {"model_type": "qwen3_5", "text_config": {"rope_parameters": rope}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"num_hidden_layers": 4}])
def test_a_wrappers_overrides_reach_its_text_model(wrapped, overrides):
    outer, inner, plain = (
        read_model_spec(wrapped, overrides=each).layers
        for each in (overrides, {"text_config": overrides}, None)
    )
    assert outer == inner != plain


def test_a_key_that_a_wrappers_text_model_lacks_gets_a_warning(wrapped, caplog):
    warn_of_unknown_overrides(wrapped, {"head_dim": 8, "text_config": {"head_dims": 8}})
    (warning,) = caplog.messages
    assert "head_dims has no effect" in warning


@pytest.mark.parametrize("overrides", [{"hidden_size": "wide"}, {"rope_scaling": "yarn"}])
def test_wrong_override_names_the_flag(read, overrides):
    with pytest.raises(StartupError, match="--hf-overrides"):
        read({}, overrides)


def test_only_a_key_that_the_config_lacks_gets_a_warning(tiny_model, caplog):
    known = {"rope_scaling": None, "mlp_bias": False, "hidden_size": 8}
    warn_of_unknown_overrides(tiny_model, known | {"max_postion_embeddings": 9})
    (warning,) = caplog.messages
    assert "max_postion_embeddings has no effect" in warning
