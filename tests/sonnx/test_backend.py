"""ONNX's own node tests and light models, from the installed package."""

import copy
import itertools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

from kancil import sonnx, tensor
from kancil.sonnx._table import FOLDABLE
from sonnx.helpers import assert_close, noise, runtime

CLAIMED = set(sonnx.Backend._rename_operators)
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DTYPES = {getattr(TensorProto, name) for name in ["FLOAT", "FLOAT16", "DOUBLE", "BOOL", *INTEGERS]}
EXCLUDED = {
    r"test_training_dropout(_default)?(_mask)?": "they expect NumPy's random mask",
}
# Their cases take or give sequences, which a whole model may not.
ON_SEQUENCES = {op for op in CLAIMED if "Sequence" in op}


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


def cases_of(cases, op):
    chosen = [c for c in cases if c.model.graph.node[-1].op_type == op and not excluded(c)]
    assert chosen
    return chosen


@pytest.mark.parametrize("op", sorted(CLAIMED - ON_SEQUENCES))
def test_node_cases(cases, op):
    for case in cases_of(cases, op):
        check(case)


def retyped(case, dtype):
    """The case with its float32 inputs as doubles that float32 cannot hold, or as integers."""
    model, inputs = copy.deepcopy(case.model), arrays(case.data_sets[0][0])
    schema = onnx.defs.get_schema(model.graph.node[-1].op_type, model.opset_import[0].version)
    position = int(schema.name == "Where")
    if dtype is None:
        return model, inputs
    name = {np.float64: "tensor(double)", np.int64: "tensor(int64)"}[dtype]
    if name not in schema.inputs[position].types or inputs[position].dtype != np.float32:
        return None
    nudge = 1 + 2**-40 * (schema.name != "Round")  # whose cases are of ties
    for i, port in enumerate(model.graph.input):
        if inputs[i].dtype == np.float32:
            x = inputs[i].astype(np.float64)
            whole = np.ceil(np.nan_to_num(x).clip(-6, 6))
            inputs[i] = np.asarray(
                x * nudge if dtype is np.float64 else whole + (whole == 0), dtype
            )
            port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model, inputs


@pytest.mark.parametrize("op", sorted(FOLDABLE.keys() - ON_SEQUENCES))
def test_folding_constants_gives_what_computing_them_gives(cases, op):
    for case, dtype in itertools.product(cases_of(cases, op), [None, np.float64, np.int64]):
        if not (variant := retyped(case, dtype)):
            continue
        model, inputs = variant
        for port in model.graph.output:
            port.ClearField("type")
        wide = any(
            x.dtype.kind in "iu" and x.size and abs(x.astype(float)).max() >= 2**31 for x in inputs
        )
        computed = (
            None if wide else sonnx.SONNXModel(model).forward(*map(tensor.from_numpy, inputs))
        )
        for port, value in zip(model.graph.input, inputs, strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
        folded = sonnx.prepare(model).run([])
        if dtype is None:
            for actual, expected in zip(folded, arrays(case.data_sets[0][1]), strict=True):
                np.testing.assert_allclose(
                    actual, expected, case.rtol, case.atol, err_msg=case.name, strict=True
                )
        for actual, expected in zip(folded, computed or (), strict=not wide):
            expected = np.asarray(expected).astype(actual.dtype)
            tolerance = 1e-4 if actual.dtype == np.float64 or dtype is np.float64 else 0
            np.testing.assert_allclose(
                actual, expected, tolerance, tolerance, err_msg=f"{case.name} {dtype}", strict=True
            )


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
