"""8-bit products for the linear layers of an ONNX graph. They need no calibration, and so no images.

A few channels of a transformer's activations are tens of times as large as the rest, and would take up the whole
range. So the channels are first mixed, in blocks, by an orthogonal matrix R, which leaves the product as it is:

    x W = (x R) (Rᵀ W)

Then each token of x R and each column of Rᵀ W is rounded on a scale of its own. No image's result depends on another's.

Shapes: I inputs and O outputs of a layer, K channels of a block.
"""

import math
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

# Larger blocks cost more time, and SigLIP's embeddings came no closer.
_BLOCK = 32
# Without VNNI, an x86 CPU adds two products of up to 255 and a weight in 16 bits. Larger weights would overflow that.
_LARGEST_WEIGHT = 64
_RUNTIME = "com.microsoft"


def quantize(graph: ir.Graph) -> int:
    """Replace the products of tokens with fixed matrices, and count them. What follows the pooling stays in float32."""
    tape, numbers = ir.tape.Tape(), count()

    def constant(values: object, dtype: type) -> ir.Value:
        value = ir.val(f"int8_{next(numbers)}", const_value=ir.tensor(np.asarray(values, dtype)))
        graph.register_initializer(value)
        return value

    @cache  # query, key and value share their input
    def rounded(x: ir.Value, width: int) -> tuple[ir.Value, ir.Value]:
        rotation_KK = _rotation(width)
        blocks = tape.op("Reshape", [x, constant([-1, len(rotation_KK)], np.int64)])
        mixed = tape.op("MatMul", [blocks, constant(rotation_KK, np.float32)])
        mixed = tape.op("Reshape", [mixed, tape.op("Shape", [x])])
        largest = tape.op("ReduceMax", [tape.op("Abs", [mixed]), constant([-1], np.int64)])
        largest = tape.op("Max", [largest, constant(1e-20, np.float32)])
        return tape.op("QuantizeLinear", [tape.op("Div", [mixed, largest]), step, zero]), largest

    products: list[Any] = [node for node in graph if _is_layer(node)]
    step, zero = constant(1 / 127, np.float32), constant(128, np.uint8)
    for node in products:
        x, weight = node.inputs
        levels_IO, scales_O = _rounded_weight(weight.const_value.numpy())
        start, (levels, largest) = len(tape.nodes), rounded(x, len(levels_IO))
        inputs = [levels, constant(levels_IO, np.int8), step, constant(scales_O, np.float32), zero]
        y = tape.op("Mul", [tape.op("MatMulIntegerToFloat", inputs, domain=_RUNTIME), largest])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes[start:], node.outputs, [y])
        if not weight.uses():
            del graph.initializers[weight.name]
    graph.opset_imports[_RUNTIME] = 1
    return len(products)


def _is_layer(node: Any) -> bool:
    if node.op_type != "MatMul":
        return False
    x, weight = node.inputs
    # A narrow layer is no faster in 8 bits.
    wide = weight.is_initializer() and len(weight.shape) == 2 and min(weight.shape) >= _BLOCK
    return wide and x.shape is not None and len(x.shape) > 2


def _rotation(width: int) -> np.ndarray:
    """Hadamard's matrix. Without the signs, an offset that all channels share would gather in the first."""
    size = math.gcd(width, _BLOCK)
    hadamard_KK = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return np.random.default_rng(0).choice([-1, 1], (size, 1)) * hadamard_KK / math.sqrt(size)


def _rounded_weight(weight_IO: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rotation_KK = _rotation(len(weight_IO)).astype(np.float32)
    mixed_IO = (rotation_KK.T @ weight_IO.reshape(-1, len(rotation_KK), weight_IO.shape[1])).reshape(weight_IO.shape)
    scales_O = np.abs(mixed_IO).max(0).clip(1e-20) / _LARGEST_WEIGHT
    return (mixed_IO / scales_O).round(), scales_O
