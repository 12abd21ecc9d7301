"""The int8 kernels against exact arithmetic. float64 holds every integer sum here."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kancil import device, sonnx, tensor
from oracle import convolution, pooling
from sonnx.helpers import model_of, node

pytestmark = pytest.mark.sweep
THREADS = int(os.environ.get("KANCIL_TEST_THREADS", "2"))
CASES = settings(max_examples=int(os.environ.get("KANCIL_INT8_CASES", "60")))
seeds, kernels = st.integers(0, 2**16), st.sampled_from(["auto", "onednn"])


class Graph:
    """Nodes between QuantizeLinear and DequantizeLinear, beside the values they should give."""

    def __init__(self, seed, shape):
        self.rng, self.nodes, self.stored = np.random.default_rng(seed), [], {}
        self.signed, zero = seed % 2 == 1, int(self.rng.choice([0, 3, 128, 255]))
        # Codes at the ends of the range are those whose pairs overflow 16 bits.
        codes = self.rng.integers(-100, 356, shape).clip(0, 255)
        self.x = (codes - zero) / 16
        self.pair("x", "x'", 1 / 16, zero)

    def pair(self, x, y, scale, zero):
        self.stored[f"{y}s"] = np.float32(scale)
        self.stored[f"{y}z"] = np.int8(zero - 128) if self.signed else np.uint8(zero)
        self.nodes += [
            node("QuantizeLinear", f"{x},{y}s,{y}z", f"{y}q"),
            node("DequantizeLinear", f"{y}q,{y}s,{y}z", y),
        ]

    def rounded(self, x, y, values):
        """The values on a grid that clips a few, and its step."""
        step, zero = float(np.float32(np.abs(values).max() / 150 or 1)), int(self.rng.integers(256))
        self.pair(x, y, step, zero)
        return np.rint(values / step).clip(-zero, 255 - zero) * step, step

    def weights(self, shape, axis):
        most = self.rng.choice([32, 33, 64, 128])
        codes = self.rng.integers(-2 * most, 2 * most, shape).clip(-most, min(most, 127))
        scales = np.float32(self.rng.uniform(0.01, 0.02, shape[axis]))
        self.stored |= {"wq": np.int8(codes), "ws": scales}
        self.nodes.append(node("DequantizeLinear", "wq,ws", "w", axis=axis))
        return codes * np.float64(scales).reshape(-1, *[1] * (len(shape) - axis - 1))

    def add(self, op, inputs, output, **attributes):
        self.nodes.append(node(op, inputs, output, **attributes))

    def check(self, expected, step, kernel, kernels="auto"):
        dev = device.create_cpu_device(threads=THREADS, kernels=kernels)
        net = sonnx.SONNXModel(model_of(self.nodes, self.x.shape, **self.stored), dev).eval()
        net.graph(True)
        x = tensor.from_numpy(np.float32(self.x), dev)
        net(x)
        errors = np.abs(net(x)[0].numpy() - expected) / step
        assert kernel in net.explain()
        assert errors.max() < 1.001
        assert (errors > 0.5).sum() <= 2 + errors.size / 20


def ended(graph, y, ending):
    """The expected result and its step, after one of the ways in which a layer `c` can end."""
    if ending == "floats":
        graph.add("Identity", "c", "y")
        return y, 1e-5 * np.abs(y).max() + 1e-9
    if ending == "sum" and y.shape == graph.x.shape:
        y, first = graph.rounded("c", "c'", y)
        graph.add("Add", "c',x'", "sum")
        y, step = graph.rounded("sum", "y", y + graph.x)
        return y, step + first
    graph.add("Relu" if ending == "relu" else "Identity", "c", "r")
    return graph.rounded("r", "y", np.maximum(y, 0) if ending == "relu" else y)


endings = st.sampled_from(["codes", "relu", "floats", "sum"])


@CASES
@given(st.data(), seeds, st.integers(1, 3), st.booleans(), endings, kernels)
def test_convolutions(data, seed, rank, transposed, ending, kernels):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    groups, ins, outs = data.draw(
        st.tuples(st.sampled_from([1, 1, 2, 3]), st.integers(1, 40), st.integers(1, 40))
        | st.tuples(st.integers(2, 70), st.just(1), st.integers(1, 2))
    )
    window, stride, dilation = each(1, 6 - rank), each(1, 3), each(1, 2)
    spans = [(k - 1) * d for k, d in zip(window, dilation, strict=True)]
    pads = [(data.draw(st.integers(0, n)), data.draw(st.integers(0, n))) for n in spans]
    if ending == "sum":
        outs, stride, pads = ins, [1] * rank, [(n // 2, n - n // 2) for n in spans]
    size = [n + span for n, span in zip(each(1, (60, 14, 4)[rank - 1]), spans, strict=True)]
    graph = Graph(seed, (data.draw(st.integers(1, 3)), groups * ins, *size))
    channels = (groups * ins, outs) if transposed else (groups * outs, ins)
    w = graph.weights((*channels, *window), int(transposed))
    graph.stored["b"] = b = np.float32(graph.rng.normal(0, 5, groups * outs))
    how = {"strides": stride, "dilations": dilation, "group": groups}
    op = "ConvTranspose" if transposed else "Conv"
    graph.add(op, "x',w,b", "c", pads=np.transpose(pads).ravel().tolist(), **how)
    oracle = convolution.conv_transpose if transposed else convolution.conv
    y = oracle(
        graph.x, w, b, stride=stride, padding=pads, dilation=dilation, group=groups
    ).output.value
    graph.check(*ended(graph, y, ending), "int8_conv", kernels)


@CASES
@given(seeds, st.lists(st.integers(1, 70), min_size=3, max_size=4), st.booleans(), endings, kernels)
def test_products(seed, sizes, turned, ending, kernels):
    *shape, outs = sizes
    graph, outs = Graph(seed, shape), shape[-1] if ending == "sum" else outs
    if turned and len(shape) == 2:
        w = graph.weights((outs, shape[-1]), 0).T
        graph.add("Gemm", "x',w", "c", transB=1)
    else:
        w = graph.weights((shape[-1], outs), 1)
        graph.add("MatMul", "x',w", "c")
    graph.check(*ended(graph, graph.x @ w, ending), "int8_conv", kernels)


@CASES
@given(seeds, st.integers(1, 3), st.integers(1, 70), st.integers(2, 3), st.integers(0, 7))
def test_pools(seed, rank, channels, side, flags):
    graph, pad, ceil = Graph(seed, (2, channels, *[7, 4, 5][:rank])), flags & 1, flags >> 1 & 1
    pad *= side > 2 or not ceil
    how = {"kernel_shape": [side] * rank, "strides": [2] * rank, "pads": [pad] * 2 * rank}
    ours = {"stride": 2, "padding": pad, "ceil_mode": bool(ceil)}
    if seed % 3 == 0:
        graph.add("MaxPool", "x'", "c", ceil_mode=ceil, **how)
        y = pooling.max_pool(graph.x, side, **ours).output.value
    elif seed % 3 == 1:
        graph.add("AveragePool", "x'", "c", ceil_mode=ceil, count_include_pad=flags >> 2, **how)
        y = pooling.avg_pool(graph.x, side, count_include_pad=flags > 3, **ours).output.value
    else:
        graph.add("GlobalAveragePool", "x'", "c")
        y = graph.x.mean(tuple(range(2, 2 + rank)), keepdims=True)
    graph.check(*graph.rounded("c", "y", y), "int8_pool")


@CASES
@given(seeds, st.lists(st.integers(1, 21), min_size=2, max_size=4), st.booleans())
def test_sums_and_concats(seed, shape, joins):
    graph = Graph(seed, shape)
    graph.add("Neg", "x", "n")
    graph.pair("n", "n'", 1 / 4, 100)
    other = np.rint(-graph.x * 4) / 4
    graph.add("Concat", "x',n',x'", "c", axis=1) if joins else graph.add("Add", "x',n'", "c")
    y = np.concatenate([graph.x, other, graph.x], 1) if joins else graph.x + other
    step = 0.0713
    graph.pair("c", "y", step, 120)
    y = np.rint(y / step).clip(-120, 135) * step
    graph.check(y, step, "int8_concat" if joins else "int8_sum")
