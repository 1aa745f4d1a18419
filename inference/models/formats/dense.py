"""Plain floating-point weights: every layer that no other format holds."""

from replique.errors import StartupError
from replique.inference.models.formats.format import Reader
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear
from replique.kernels.linear import DenseWeight, Weight


def read(reader: Reader, linear: Linear, rows: slice) -> DenseWeight:
    stack = linear.stacked_in
    if stack and stack.name in reader.files:
        rows = slice(stack.first_row + rows.start, stack.first_row + rows.stop)
        return DenseWeight(reader.floats(stack.name, stack.shape, (stack.expert, rows)))
    if f"{linear.name}.qweight" in reader.files:
        raise StartupError(
            f"The weights in {reader.files.folder} are quantised but nothing says how; "
            "add the model's quantize_config.json."
        )
    return DenseWeight(reader.floats(f"{linear.name}.weight", linear.shape, (rows,)))


def random(draw: RandomTensors, linear: Linear, rows: slice) -> DenseWeight:
    return DenseWeight(draw.floats(linear.name, linear.shape, linear.random, (rows,)))


def dequantize(weight: Weight) -> DenseWeight:
    if isinstance(weight, DenseWeight):
        return weight
    codes = weight.codes.unflatten(1, (-1, weight.group_size))
    values = ((codes - weight.zeros[..., None]) * weight.scales[..., None]).flatten(1)
    if weight.order is not None:
        values = values[:, weight.order.argsort()]
    return DenseWeight(values, weight.bias)
