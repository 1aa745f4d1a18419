"""Tiny GPTQ, AWQ and compressed-tensors checkpoints, in each variant of the formats."""

import json

import numpy as np

from tests.support.checkpoints import random_weights, tiny_config, write_files

_AWQ_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]


def write_quantized_checkpoint(
    folder,
    architecture="llama",
    method="gptq",
    *,
    bits=4,
    group_size=32,
    sym=False,
    desc_act=False,
    checkpoint_format="gptq",
    labels=None,
    layers=None,
    spurious_biases=False,
    separate_file=None,
    twin=None,
    tokenizer=True,
    **overrides,
):
    """Write an fp16 model with quantised layers, and into `twin` its exact fp32 equivalent.

    `labels` change what the config says but not the tensors. `layers` maps the end of a layer's
    name to its own settings, or to None to leave it dense.
    """
    config = tiny_config(architecture, torch_dtype="float16", **overrides)
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    layers = {"embed_tokens": None, "lm_head": None, ".gate": None, **(layers or {})}
    stored, exact = {}, {}
    for name, values in random_weights(config).items():
        layer = name.removesuffix(".weight")
        own = next((own for end, own in layers.items() if layer.endswith(end)), {})
        if values.ndim != 2 or own is None or layer.endswith("router.layer"):
            stored[name] = values.astype(np.float16)
            exact[name] = stored[name].astype(np.float32)
            continue
        tensors, exact[name] = _quantize(values, method, checkpoint_format, **settings | own)
        stored |= {f"{layer}.{part}": tensor for part, tensor in tensors.items()}
        if spurious_biases:
            stored[f"{layer}.bias"] = np.zeros(len(values), np.float16)  # A real one comes later.

    if twin:
        write_files(twin, {**config, "torch_dtype": "float32"}, exact, tokenizer=False)
    if method == "awq":
        declared = {"bits": bits, "group_size": group_size, "zero_point": True, "version": "gemm"}
    elif method == "compressed-tensors":
        declared = _compressed_config(checkpoint_format, settings, layers)
    else:
        declared = {**settings, "checkpoint_format": checkpoint_format}
    declared = {"quant_method": method, **declared, **(labels or {})}
    declared = {key: value for key, value in declared.items() if value is not None}
    if not separate_file:
        config["quantization_config"] = declared
    folder = write_files(folder, config, stored, tokenizer=tokenizer)
    if separate_file:
        (folder / separate_file).write_text(json.dumps(declared))
    return folder


def _compressed_config(layout, settings, layers):
    def group(target, bits, group_size, sym, desc_act):
        weights = {"type": "int", "num_bits": bits, "symmetric": sym, "group_size": group_size}
        weights["strategy"] = "channel" if group_size == -1 else "group"
        return {"targets": [target], "weights": weights | {"actorder": desc_act and "group"}}

    groups = {end: group(f"re:.*{end}$", **settings | own) for end, own in layers.items() if own}
    return {
        "format": layout,
        "config_groups": {"all": group("Linear", **settings), **groups},
        "ignore": [f"re:.*{end}$" for end, own in layers.items() if own is None],
    }


def _quantize(values, method, checkpoint_format, bits, group_size, sym, desc_act, order_seed=0):
    """Round to nearest. Returns the stored tensors and the weight that they stand for."""
    outputs, inputs = values.shape
    group_of = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:
        group_of = np.random.default_rng(order_seed).permutation(group_of)
    groups, highest = group_of.max() + 1, 2**bits - 1
    reach = np.stack([abs(values[:, group_of == group]).max(axis=1) for group in range(groups)])
    scales = (2 * reach / highest).astype(np.float16)
    zeros = np.full((groups, outputs), 2 ** (bits - 1))
    if not sym:
        zeros += np.random.default_rng(1).integers(-2, 3, zeros.shape)
        zeros[0, :4] = 0, 0, highest, 0  # Format 1 borrows across these, and a sign bit is set.
    steps = scales[group_of].astype(np.float32)
    codes = np.clip(np.rint(values.T / steps) + zeros[group_of], 0, highest).astype(np.int64)
    exact = np.ascontiguousarray(((codes - zeros[group_of]) * steps).T, np.float32)

    if method == "awq":
        qweight, qzeros = (_pack(each, bits, _AWQ_NIBBLES) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, exact
    if method == "compressed-tensors":
        tensors = {"weight_scale": scales.T}
        if checkpoint_format == "pack-quantized":
            padded = np.pad(zeros, [(0, 0), (0, -outputs % (32 // bits))])
            tensors["weight_packed"], zeros = _pack(codes.T, bits), _pack(padded, bits).T
        else:
            tensors["weight"], zeros = (
                (x.T - 2 ** (bits - 1)).astype("i1") for x in (codes, zeros)
            )
        tensors |= {} if sym else {"weight_zero_point": zeros}
        return tensors | ({"weight_g_idx": group_of.astype(np.int32)} if desc_act else {}), exact
    qzeros = _pack(zeros, bits)
    if checkpoint_format == "gptq":
        qzeros -= _pack(np.ones_like(zeros), bits)
    tensors = {"qweight": _pack(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
    return {**tensors, "g_idx": group_of.astype(np.int32)}, exact


def _pack(codes, bits, order=None):
    """int32 words along the last axis, lowest bits first."""
    per_word = 32 // bits
    fields = codes.reshape(len(codes), -1, per_word)[..., order or slice(None)]
    return (fields << bits * np.arange(per_word)).sum(axis=-1).astype(np.uint32).view(np.int32)
