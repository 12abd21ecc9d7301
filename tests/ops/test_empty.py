"""An empty batch gives an empty output, a loss of 0, and zero gradients for the parameters."""

import numpy as np
import pytest

from kancil import autograd as ag
from kancil import layer
from kancil.tensor import to_numpy
from ops.calls import KERNELS
from ops.harness import get_device, place

pytestmark = pytest.mark.usefixtures("training")

X = (0, 6, 8, 8)
# The function, its inputs' shapes and its output's shape.
CASES = {
    "conv": (ag.conv, [X, (4, 6, 3, 3), (4,)], (0, 4, 6, 6)),
    "depthwise": (lambda *xs: ag.conv(*xs, group=6), [X, (6, 1, 3, 3), (6,)], (0, 6, 6, 6)),
    "conv_4d": (ag.conv, [(0, 2, 3, 3, 3, 3), (4, 2, 2, 2, 2, 2), (4,)], (0, 4, 2, 2, 2, 2)),
    "conv_transpose": (ag.conv_transpose, [X, (6, 4, 3, 3), (4,)], (0, 4, 10, 10)),
    "instance_norm": (ag.instance_norm, [X, (6,), (6,)], X),
    "group_norm": (lambda x, *rest: ag.group_norm(x, 2, *rest), [X, (6,), (6,)], X),
    "layer_norm": (ag.layer_norm, [X, (8,), (8,)], X),
    "max_pool": (lambda x: ag.max_pool(x, 2), [X], (0, 6, 4, 4)),
    "avg_pool": (lambda x: ag.avg_pool(x, 2), [X], (0, 6, 4, 4)),
    "globalaveragepool": (ag.globalaveragepool, [X], (0, 6, 1, 1)),
    "im2col": (lambda x: ag.im2col(x, 3), [X], (0, 54, 36)),
    "col2im": (lambda x: ag.col2im(x, (8, 8), 3), [(0, 54, 36)], X),
    "upsample": (lambda x: layer.Upsample(2, mode="linear")(x), [X], (0, 6, 16, 16)),
    "cat": (lambda *xs: ag.cat(list(xs), 1), [X, X], (0, 12, 8, 8)),
    "split": (lambda x: ag.split(x, 1, [2, 4])[1], [X], (0, 4, 8, 8)),
    "flatten": (ag.flatten, [X], (0, 384)),
    "transpose": (lambda x: ag.transpose(x, (0, 2, 3, 1)), [X], (0, 8, 8, 6)),
    "empty_slice": (lambda x: x[2:2], [(4, 3)], (0, 3)),
    "gather": (lambda x: ag.gather(x, 1, [5, 0]), [X], (0, 2, 8, 8)),
    "gather_nothing": (lambda x: ag.gather(x, 1, []), [(2, 3)], (2, 0)),
    "pad": (lambda x: ag.pad(x, "edge", [0, 0, 1, 1] * 2), [X], (0, 6, 10, 10)),
    "pad_nothing": (lambda x: ag.pad(x, "constant", [1, 1]), [(0,)], (2,)),
    "tile": (lambda x: ag.tile(x, [0, 2]), [(2, 3)], (0, 6)),
    "reduce_max": (lambda x: ag.reduce_max(x, [2, 3]), [X], (0, 6, 1, 1)),
    "space_to_depth": (lambda x: ag.space_to_depth(x, 2), [X], (0, 24, 4, 4)),
    "ranking_loss": (ag.ranking_loss, [(0, 5), (0, 5)], (1,)),
    "matmul": (ag.matmul, [(0, 5), (5, 3)], (0, 3)),
    "matmul_over_nothing": (ag.matmul, [(4, 0), (0, 3)], (4, 3)),
    "gemm": (ag.gemm, [(0, 5), (5, 3), (3,)], (0, 3)),
    "add_bias": (ag.add_bias, [(0, 5), (5,)], (0, 5)),
    "mul": (ag.mul, [X, (6, 1, 1)], X),
    "reduce_sum": (lambda x: ag.reduce_sum(x, [0]), [X], (1, 6, 8, 8)),
    "relu": (ag.relu, [X], X),
    "gelu": (lambda x: ag.gelu(x), [X], X),
    "softmax": (ag.softmax, [(0, 5)], (0, 5)),
    "labels": (lambda x: ag.softmax_cross_entropy(x, place(np.zeros(0, int))), [(0, 5)], (1,)),
    "rows": (lambda x: ag.softmax_cross_entropy(x, place(np.zeros(X))), [X], (1,)),
    "all_ignored": (
        lambda x: ag.softmax_cross_entropy(x, place([9, 9]), ignore_index=9),
        [(2, 5)],
        (1,),
    ),
}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_nothing_in_gives_zeros_out(name, kernels):
    function, shapes, output_shape = CASES[name]
    dev = get_device(kernels)
    inputs = [place(np.ones(shape), dev) for shape in shapes]
    for shape in [*shapes, output_shape]:
        place(np.full(shape, np.nan), dev)  # Soils the pool, to expose a result left unwritten.
    y = function(*inputs)
    gradients = ag.grad(y, inputs, place(np.ones(output_shape), dev))
    for result, shape in zip([y, *gradients], [output_shape, *shapes], strict=True):
        np.testing.assert_array_equal(to_numpy(result), np.zeros(shape, np.float32), strict=True)
