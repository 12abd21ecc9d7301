"""ONNX's dtypes, in constants and in tensors, which hold only float32 and int32."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from kancil import sonnx
from kancil.tensor import from_numpy as T
from sonnx.helpers import model_of, node, noise, runtime

MOST, LEAST = 2**31 - 1, -(2**31)


def on_arrays(proto, x):
    """With `x` as an input, and as a constant."""
    yield sonnx.prepare(proto).run([x])
    folded = type(proto).FromString(proto.SerializeToString())
    folded.graph.initializer.append(numpy_helper.from_array(x, "x"))
    yield sonnx.prepare(folded).run([])


def on_tensors(proto, x):
    net = sonnx.SONNXModel(proto)
    net.eval()
    for recorded in (False, True, True):
        net.graph(recorded)
        yield net(T(x))


def assert_exact(nodes, x, expected=None, tensors=True, **stored):
    proto = model_of(nodes, x.shape, dtype=x.dtype, **stored)
    expected = runtime(proto, x)[0] if expected is None else expected
    for (y,) in on_arrays(proto, x):
        np.testing.assert_array_equal(y, expected, strict=True)
    for (y,) in on_tensors(proto, x) if tensors else ():
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("axes", [[-2, -1], [2, 1], [-1, 0], [3, -5, 1]])
def test_unsqueeze_numbers_axes_as_in_the_result(axes):
    assert_exact([node("Unsqueeze", "x", axes=axes)], noise(2, 3), opset=11)


def test_a_cast_to_float16_rounds():
    x = np.array([0.1, 2049, 2051, -1e-7, 3e-5, 65519, 65520, -1e9, np.nan], np.float32)
    back = node("Cast", "h", to=TensorProto.FLOAT)
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    assert_exact([node("Cast", "x", "h", to=TensorProto.FLOAT16), back], x, expected)
    assert_exact([node("CastLike", "x,like", "h"), back], x, expected, like=np.float16(0))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int16, np.int64, np.float64])
@pytest.mark.parametrize("source", ["x", "c"])
def test_cast_like_takes_the_dtype_of_a_computed_tensor(dtype, source):
    code = numpy_helper.from_array(np.zeros((), dtype)).data_type
    nodes = [node("Cast", "x", "like", to=code), node("CastLike", f"{source},like", "cast")]
    x = np.array([3, 0, -200, 70000])
    assert_exact([*nodes, node("Cast", "cast", to=TensorProto.FLOAT)], x, c=x[::-1])


def test_cast_like_to_the_dtype_of_a_comparison():
    nodes = [node("Less", "x,x", "like"), node("CastLike", "x,like", "cast")]
    x = np.array([3, 0, -0.5], np.float32)
    assert_exact([*nodes, node("Cast", "cast", to=TensorProto.FLOAT)], x)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("divisor", [1, 2, -3, 7, MOST, LEAST])
def test_division_and_remainder_at_the_ends_of_int32(dtype, divisor):
    x = np.array([LEAST, LEAST + 1, -(2**24) - 1, -1, 0, 5, MOST - 1, MOST], dtype)
    for only in (node("Div", "x,d"), node("Mod", "x,d"), node("Mod", "x,d", fmod=1)):
        assert_exact([only], x, d=dtype(divisor))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sums_and_powers_past_the_integers_of_float32(dtype):
    x = np.array([[2**24 + 1, 2, 2**29 + 1], [-(2**28) - 1, -5, 7]], dtype)
    for op in ("ReduceSum", "ReduceL1", "ReduceMean"):
        assert_exact([node(op, "x,axes")], x, axes=[1])
    small = np.array([[4097, 5, 40001], [-3, 7, 3]], dtype)
    for op in ("ReduceSumSquare", "ReduceProd", "ReduceL2"):
        assert_exact([node(op, "x,axes")], small, axes=[1])
    for power in (dtype(19), np.float32(19)):
        assert_exact([node("Pow", "x,p")], np.array([3, -3, 2], dtype), p=power)
    assert_exact([node("MatMul", "x,w")], x, w=np.ones((3, 2), dtype))
    assert_exact([node("Pad", "x,pads,v")], x, pads=[0, 1, 0, 0], v=dtype(2**24 + 1))
    scatter = node("ScatterElements", "x,at,u", axis=1, reduction="add")
    assert_exact([scatter], x, at=[[0, 0]], u=np.array([[1, 2**24 + 1]], dtype))


@pytest.mark.parametrize(
    "only",
    [
        *(node(op, "x,x") for op in ("Add", "Mul")),
        *(node(op, "x") for op in ("Neg", "Abs", "ReduceL1")),
        node("Sub", "two,x"),
        node("Pow", "x,two"),
    ],
    ids=lambda only: only.op_type,
)
def test_int64_past_int32_is_exact_in_arrays_and_raises_in_tensors(only):
    x = np.array([LEAST, 7])
    assert_exact([only], x, tensors=False, two=2)
    with pytest.raises(ValueError, match="int32"):
        next(on_tensors(model_of([only], [2], dtype=np.int64, two=2), x))


@pytest.mark.parametrize("reduction", ["add", "mul"])
def test_a_scatter_of_int64_does_not_wrap(reduction):
    only = node("ScatterElements", "x,at,x", reduction=reduction)
    assert_exact([only], np.array([-46340, 1]), at=[0, 1])
    with pytest.raises(ValueError, match="int32"):
        next(on_tensors(model_of([only], [2], dtype=np.int64, at=[0, 1]), np.array([2**30, 1])))


def test_an_unsigned_difference_that_wraps_past_int32_raises_in_tensors():
    x, nodes = np.array([1, 7], np.uint32), [node("Sub", "x,c", "d"), node("Div", "d,c")]
    assert_exact(nodes, x, tensors=False, c=np.uint32(2))
    with pytest.raises(ValueError, match="int32"):
        next(on_tensors(model_of(nodes, [2], dtype=np.uint32, c=np.uint32(2)), x))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.int32])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
def test_narrow_integers_wrap_between_nodes(dtype, op):
    x = np.array([np.iinfo(dtype).min, 3, np.iinfo(dtype).max], dtype)
    nodes = [node(op, "x,c", "r"), node("Cast", "r", to=TensorProto.INT64)]
    assert_exact(nodes, x, c=dtype(100))


@pytest.mark.parametrize(
    "only",
    [
        node("Clip", "x,zero,most"),
        node("Clip", "x,least,zero"),
        node("Min", "x,most"),
        node("Max", "least,x"),
        node("Less", "x,most"),
        node("GreaterOrEqual", "least,x"),
        node("Equal", "x,most"),
    ],
    ids=lambda only: only.op_type,
)
def test_bounds_past_int32(only):
    assert_exact([only], np.array([LEAST, -1, 3, MOST]), zero=0, most=2**63 - 1, least=-(2**63))


def test_float_bounds_past_float32():
    assert_exact([node("Clip", "x,a,b")], np.array([-3, 0.5]), a=-1e308, b=1e308)


PICKING = [
    *(node(op, "x") for op in ("Transpose", "Flatten", "ReduceMax", "ReduceMin", "Sign")),
    *(node(op, "x,other") for op in ("Max", "Min", "Less", "Equal")),
    *(node(op, "x,at") for op in ("Gather", "Tile")),
    node("Concat", "x,other", axis=0),
    node("Slice", "x,at,ends"),
    node("Pad", "x,pads"),
    node("Where", "mask,x,other"),
    node("ArgMax", "x", axis=1),
]


@pytest.mark.parametrize("only", PICKING, ids=lambda only: only.op_type)
@pytest.mark.parametrize(
    "x",
    [
        np.array([[2**62, 2**62 + 1, 0], [-(2**63), 3, -3]]),
        np.array([[1, 1 + 1e-12, 0], [-1e300, 0.1, np.inf]]),
    ],
    ids=["int64", "double"],
)
def test_constants_that_no_tensor_can_hold_are_picked_and_compared_exactly(only, x):
    stored = {"other": x[:1, ::-1], "at": [1, 1], "ends": [2**63 - 1] * 2, "mask": x > 1}
    proto = model_of([only], x.shape, dtype=x.dtype, pads=[0, 1, 1, 0], **stored)
    (expected,) = runtime(proto, x)
    proto.graph.initializer.append(numpy_helper.from_array(x, "x"))
    np.testing.assert_array_equal(sonnx.prepare(proto).run([])[0], expected, strict=True)


@pytest.mark.parametrize("only", [node("Div", "x,zero"), node("Mod", "x,zero")])
def test_an_integer_over_zero_raises(only):
    proto = model_of([only], [1], dtype=np.int64, zero=0)
    for runs in (on_arrays, on_tensors):
        with pytest.raises(ValueError, match=r"\(Div|\(Mod"):
            next(runs(proto, np.array([1])))


@pytest.mark.parametrize(
    ("op", "x", "other"),
    [
        ("Sub", [1700000001.0, 1700000002.5], 1700000000.0),
        ("Div", [1e-50, 1e-60], [1e-55, 1e-60]),
        ("Greater", [1 + 1e-12, 1.0], 1.0),
        ("MatMul", [0.1, 0.2], [1.0, 3.0]),
    ],
)
def test_double_inputs_are_not_rounded_before_plain_arithmetic(op, x, other):
    proto = model_of([node(op, "x,other")], [1, 2], dtype=np.float64, other=other)
    (expected,) = runtime(proto, np.array([x]))
    for count in (1, 3):
        (actual,) = sonnx.prepare(proto).run([np.array([x] * count)])
        np.testing.assert_allclose(actual, expected.repeat(count, 0), 1e-6)
