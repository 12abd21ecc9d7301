"""Every op that can be imported."""

from kancil.sonnx import _math_ops, _network_ops, _quantized, _resize, _sequence_ops, _shape_ops
from kancil.sonnx._node import Function

# These give arrays, or pass on what they are given.
ON_HOST: dict[str, Function] = _shape_ops.ON_HOST | _sequence_ops.ON_HOST
# With no Tensor among their inputs, the host gets their results too.
FOLDABLE: dict[str, Function] = _math_ops.OPS | _shape_ops.OPS | _sequence_ops.OPS

OPS: dict[str, Function] = FOLDABLE | ON_HOST | _network_ops.OPS | _resize.OPS | _quantized.OPS
