"""Kancil's own matrix product, on sizes that take each way of cutting it up."""

import numpy as np
import pytest

from graph.twins import programs
from kancil import _core, _debug, autograd, layer, tensor
from kancil._engine.dispatch import describe, plain_layout, run
from kancil._engine.ir import Spec
from kancil._ops.matmul import Matmul
from ops.harness import Inference, Setting, get_device
from oracle.bound import assert_close, round_to, terms

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]
THREADS = pytest.mark.parametrize("threads", [1, 3, 16])
TURNS = pytest.mark.parametrize("turned", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [round_to("bfloat16", rng.standard_normal(shape)) for shape in shapes]


def placer(threads):
    return Setting(threads=threads, precision="float32", hostile=True).place


def stored(xs, turned):
    return [x.swapaxes(-1, -2) if flag else x for x, flag in zip(xs, turned, strict=True)]


@THREADS
@TURNS
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(410, 270, 203), (40, 1100, 80), (1, 70, 3100), (13, 600, 401), (450, 90, 1), (3, 70000, 2)],
)
def test_product_over_several_blocks(m, k, n, turned, threads):
    """Broadcasting keeps it from oneDNN in bfloat16 too."""
    a, b, bias = drawn((m, k), (2, k, n), (n,))
    place = Setting(threads=threads, hostile=True).place
    xs = [place(x)._value for x in (*stored((a, b), turned), bias)]
    with _debug.trace() as steps:
        y = tensor.Tensor._of(run(Matmul(*map(bool, turned)), *xs))
    assert steps[-1].implementation == "kancil:product"
    assert_close(np.asarray(y), terms(a) @ b + bias, 1e-5)


@THREADS
@TURNS
@pytest.mark.parametrize(
    "strides",
    [
        lambda rows, columns: (rows * columns * 3, columns, 3 * columns, 1),
        lambda rows, columns: (3 * rows * (columns + 5), rows * (columns + 5), columns + 5, 1),
        lambda rows, columns: (columns * rows, 2 * columns * rows, 1, rows),
    ],
    ids=["heads", "gaps", "columns"],
)
@pytest.mark.parametrize("shared", [False, True])
def test_strided_operands_and_results_are_not_copied(shared, strides, turned, threads):
    a, b = drawn((2, 3, 50, 37), (37, 29) if shared else (2, 3, 37, 29))
    values = [placer(threads)(x)._value for x in stored((a, b), turned)]
    native, op = values[0].device._native, Matmul(*map(bool, turned))

    def view(shape):
        layout = _core.Layout(shape)
        return layout.with_strides(strides(*shape[2:])) if len(shape) == 4 else layout

    layouts, wish = [view(x.shape) for x in values], view((2, 3, 50, 29))
    request = describe(op, tuple(x.spec for x in values))[1].wishing([wish])
    kernel = _core.prepare(native, request, layouts)
    assert (kernel.inputs, kernel.outputs) == (layouts, [wish])
    arrays = [x.memory().arrange(native, to) for x, to in zip(values, layouts, strict=True)]
    (y,) = _core.execute(native, request, arrays, None)
    assert_close(_core.download(native, y), terms(a) @ b, 1e-5)


@THREADS
@pytest.mark.parametrize("leading", [(), (700,), (8, 7, 7), (2, 1, 3, 1, 5)], ids=str)
@pytest.mark.parametrize(("width", "out"), [(40, 100), (128, 20), (3, 1)])
def test_linear_takes_one_product_for_each_gradient(width, out, leading, threads):
    x, W, b, dy = drawn((*leading, width), (width, out), (out,), (*leading, out))
    place, linear = placer(threads), layer.Linear(out)
    given = place(x)
    given.requires_grad = True
    linear(given)
    linear.set_params({"W": W, "b": b})
    with _debug.trace() as steps:
        y = linear(given)
        gradients = autograd.grad(y, [given, linear.W, linear.b], place(dy))
    assert [step.kernel for step in steps if step.kernel != "reshape"] == ["matmul"] * 3
    rows, dys = x.reshape(-1, width), dy.reshape(-1, out)
    assert y.shape == dy.shape
    assert_close(np.asarray(y).reshape(-1, out), terms(rows) @ W + b, 1e-5)
    assert_close(np.asarray(gradients[0]).reshape(-1, width), terms(dys) @ W.T, 1e-5)
    assert_close(np.asarray(gradients[1]), terms(rows.T) @ dys, 1e-5)
    assert_close(np.asarray(gradients[2]), terms(np.ones(len(dys))) @ dys, 1e-5)


@THREADS
@pytest.mark.parametrize("columns", [1, 4, 8, 16, 49, 300])
def test_a_shared_left_side_has_one_gradient(columns, threads):
    W, x, dy = drawn((30, 20), (5, 4, 20, columns), (5, 4, 30, columns))
    place = placer(threads)
    left = place(W)
    left.requires_grad = True
    y = left @ place(x)
    with _debug.trace() as steps:
        (gradient,) = autograd.grad(y, [left], place(dy))
    assert [step.kernel for step in steps if step.kernel != "reshape"] == ["matmul"]
    assert_close(np.asarray(gradient)[None, None], (terms(dy) @ x.swapaxes(2, 3)).sum((0, 1)), 1e-5)


@THREADS
@pytest.mark.parametrize(("m", "k", "n"), [(200, 40, 700), (20, 9000, 20), (5, 3000, 3)])
@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda y, z: autograd.relu(y + z), lambda y, z: np.maximum(y + z, 0)),
        (lambda y, z: autograd.tanh(y * 0.01) + z, lambda y, z: np.tanh(y * 0.01) + z),
    ],
    ids=["compiled", "interpreted"],
)
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_an_expression_runs_inside_the_product(layout, ours, exact, m, k, n, threads):
    x, W, z = drawn((2, m, k), (k, n), (2, m, n))
    place = placer(threads)
    weights, other = place(W), place(z)
    net = Inference(lambda x: ours(x @ weights, other))
    y = net(_debug.arranged(place(x), layout))
    assert [step.name for step in programs(net)[0].main.steps] == ["matmul"]
    assert_close(np.asarray(y), exact(x.astype(float) @ W, z), 1e-5)


@TURNS
def test_nan_keeps_to_its_row_and_column(turned):
    a, b = drawn((53, 70), (70, 45))
    a[52, 69], b[0, 44] = np.nan, np.inf
    xs = [placer(3)(x)._value for x in stored((a, b), turned)]
    y = np.asarray(tensor.Tensor._of(run(Matmul(*map(bool, turned)), *xs)))
    assert np.isnan(y[52]).all() and np.isinf(y[:52, 44]).all() and np.isfinite(y[:52, :44]).all()


@pytest.mark.parametrize("threads", [2, 7, 32, 56, 128])
@pytest.mark.parametrize(
    ("op", "a", "b"),
    [
        (Matmul(), (3136, 192), (192, 768)),
        (Matmul(True), (50176, 40), (50176, 160)),
        (Matmul(), (1, 4096), (4096, 4096)),
        (Matmul(), (64, 25088), (25088, 10)),
    ],
    ids=str,
)
def test_large_products_keep_the_threads_busy(op, a, b, threads):
    specs = Spec(a), Spec(b)
    native, layouts = get_device("auto", threads)._native, list(map(plain_layout, specs))
    tasks = _core.prepare(native, describe(op, specs)[1], layouts).tasks
    assert tasks / (-(-tasks // threads) * threads) >= 0.8
