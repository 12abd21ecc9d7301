"""Every op that can be imported."""

from kancil.sonnx import _math_ops, _network_ops, _resize, _shape_ops
from kancil.sonnx._node import Function

# With no Tensor among their inputs these run on the host, in ONNX's own dtypes.
FOLDABLE: dict[str, Function] = _math_ops.OPS | _shape_ops.OPS

OPS: dict[str, Function] = FOLDABLE | _shape_ops.ON_HOST | _network_ops.OPS | _resize.OPS
