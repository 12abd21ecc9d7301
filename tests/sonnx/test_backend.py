"""ONNX's own node tests and light models, from the installed package."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

from kancil import sonnx, tensor
from sonnx.helpers import assert_close, noise, runtime

CLAIMED = set(sonnx.Backend._rename_operators)
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DTYPES = {getattr(TensorProto, name) for name in ["FLOAT", "FLOAT16", "DOUBLE", "BOOL", *INTEGERS]}
EXCLUDED = {
    r"test_training_dropout(_default)?(_mask)?": "they expect NumPy's random mask",
    r"test_mod_.*float.*": "Mod is for shape arithmetic; no kernel gives a float's exact remainder",
    r"test_reduce_max_empty_set_bool": "bools are floats, and the maximum of none is -inf",
}


@pytest.fixture(scope="module")
def cases():
    """Those on tensors of the dtypes that load, except the ones that spell an op out in others."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return [
        case
        for case in found
        if "_expanded" not in case.name
        and all(node.domain == "" for node in case.model.graph.node)
        and {
            value.type.tensor_type.elem_type
            for value in (*case.model.graph.input, *case.model.graph.output)
        }
        <= DTYPES
    ]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values]


def check(case):
    for inputs, outputs in case.data_sets:
        results = sonnx.Backend.run_model(case.model, arrays(inputs))
        for actual, expected in zip(results, arrays(outputs), strict=True):
            np.testing.assert_allclose(
                actual, expected, case.rtol, case.atol, err_msg=case.name, strict=True
            )


def excluded(case):
    return any(re.fullmatch(pattern, case.name) for pattern in EXCLUDED)


@pytest.mark.parametrize("op", sorted(CLAIMED))
def test_node_cases(cases, op):
    chosen = [c for c in cases if c.model.graph.node[-1].op_type == op and not excluded(c)]
    assert chosen
    for case in chosen:
        check(case)


@pytest.mark.parametrize("pattern", EXCLUDED)
def test_each_exclusion_is_needed(cases, pattern):
    chosen = [case for case in cases if re.fullmatch(pattern, case.name)]
    assert chosen
    for case in chosen:
        with pytest.raises((AssertionError, NotImplementedError)):
            check(case)


def test_the_manual_lists_the_claimed_ops():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    table = page.partition("### Ops")[2].strip().partition("\n\n")[0]
    rows = [row.split("|")[2] for row in table.splitlines()[2:]]
    assert sorted(" ".join(rows).split()) == sorted(CLAIMED)


def with_random_weights(model):
    """A light model fills each weight with one value. Its logits become a second output."""
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
    roles = {name: (n.op_type, i) for n in graph.node for i, name in enumerate(n.input)}
    for node in [n for n in graph.node if n.op_type == "ConstantOfShape"]:
        shape, (name,) = stored[node.input[0]], node.output
        values = rng.random(shape, np.float32) - np.float32(0.5)
        if roles[name] in (("BatchNormalization", 1), ("BatchNormalization", 4)):
            values = values / 2 + np.float32(0.9)
        elif len(shape) > 1:
            fan_in = shape[-1] if roles[name][0] == "Reshape" else np.prod(shape[1:])
            values *= np.float32(np.sqrt(20 / fan_in))
        graph.initializer.append(numpy_helper.from_array(values, name))
        graph.node.remove(node)
    model.ir_version = 7  # from which initializers need not be inputs
    if graph.node[-1].op_type == "Softmax":
        graph.output.append(onnx.helper.make_empty_tensor_value_info(graph.node[-1].input[0]))
    return model


@pytest.mark.parametrize(
    "name",
    [
        *["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"],
        *(pytest.param(n, marks=pytest.mark.large) for n in ["bvlc_alexnet", "vgg19", "zfnet512"]),
    ],
)
def test_light_models_match_onnx_runtime(name):
    model = with_random_weights(onnx.load(Path(DATA_DIR, "light", f"light_{name}.onnx")))
    x = noise(1, 3, 224, 224)
    expected = runtime(model, x)
    logits = expected[-1]
    assert np.isfinite(logits).all()
    assert logits.std() > 1e-3
    net = sonnx.SONNXModel(model)
    net.eval()
    for recorded in (False, True):
        net.graph(recorded)
        for actual, wanted in zip(net(tensor.from_numpy(x)), expected, strict=True):
            assert_close(actual, wanted, 1e-4)
