"""Small ONNX models, and ONNX Runtime as their oracle."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from kancil import autograd, profiler, sonnx, tensor


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas."""
    return helper.make_node(
        op, inputs.split(",") if inputs else [], outputs.split(","), **attributes
    )


def model_of(nodes, shape, *, opset=19, outputs="y", dtype=np.float32, **initializers):
    """Its input is the tensor `x`. The outputs' types are inferred."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(
                "x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split(",")],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.shape_inference.infer_shapes(model)


def runtime(model, *arrays):
    options = pytest.importorskip("onnxruntime").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = pytest.importorskip(
        "onnxruntime"
    ).GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = pytest.importorskip("onnxruntime").InferenceSession(
        source, options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, {v.name: a for v, a in zip(session.get_inputs(), arrays, strict=True)})


def assert_close(actual, expected, tolerance=1e-5):
    """In relative L2, or exactly where there are infinities."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.linalg.norm(actual[finite].astype(float) - expected[finite])
    assert error <= tolerance * np.linalg.norm(expected[finite].astype(float))


def assert_as_runtime(model, *arrays, tolerance=1e-5):
    pairs = zip(sonnx.prepare(model).run(arrays), runtime(model, *arrays), strict=True)
    for actual, expected in pairs:
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)


class Classifier(sonnx.SONNXModel):
    def train_one_batch(self, x, y):
        (out,) = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss


def replayed_kernels(net, *arrays):
    """How often each kernel runs on each input shape, once the step is recorded."""
    tensors = [tensor.from_numpy(array) for array in arrays]
    for _ in range(2):
        net(*tensors)
    with profiler.profile() as profile:
        net(*tensors)
    return Counter((s.kernel, s.implementation, s.shapes[:1]) for s in profile.steps)
