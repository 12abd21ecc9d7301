"""What the case table cannot say of attention: masks' dtypes, dropout, threads, NaN and memory."""

import numpy as np
import pytest

import oracle
from kancil import _core, _debug, autograd, tensor
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Spec
from kancil._ops.attention import Attention
from ops.harness import get_device, guarded_device, place
from oracle.attention import attention as reference

pytestmark = pytest.mark.usefixtures("training")

SHORT, LONG = 20, 300  # the first keeps its weights, and the second has several tiles each way


def operands(tokens, batch=(2, 2), width=16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((*batch, tokens, width)).astype(np.float32) for _ in range(4)]


def both_ways(arrays, dev=None, **options):
    *xs, dy = (place(x, dev) for x in arrays)
    y = autograd.attention(*xs, **options)
    return [np.asarray(t) for t in (y, *autograd.grad(y, xs, dy))]


def assert_matches(results, arrays, **options):
    *xs, dy = (x.astype(np.float64) for x in arrays)
    expected = reference(*xs, **options)
    wanted = [expected.output, *expected.pullback(oracle.terms(dy))]
    for name, actual, value in zip(("y", "dq", "dk", "dv"), results, wanted, strict=False):
        oracle.assert_close(actual, value, what=name)


KEEP = np.tri(SHORT, k=2, dtype=bool)


@pytest.mark.parametrize(
    "mask",
    [
        lambda: KEEP,
        lambda: KEEP.tolist(),
        lambda: KEEP.astype(np.int64),
        lambda: place(KEEP).as_type("int"),
        lambda: np.where(KEEP, 0, -np.inf),
        lambda: (place(KEEP) - 1) * 1e9,
    ],
)
def test_each_way_to_hide_keys_gives_the_same(mask):
    assert_matches(both_ways(operands(SHORT), mask=mask()), operands(SHORT), keep=KEEP)


@pytest.mark.parametrize(
    ("mask", "remedy"),
    [
        (lambda: place(KEEP), r"as_type\('int'\)"),
        (lambda: (place(np.arange(SHORT)) < 7).reshape((1, 1, 1, SHORT)), r"as_type\('int'\)"),
        (lambda: place(np.ones(SHORT, bool)), r"as_type\('int'\)"),
        (lambda: np.where(KEEP, 0, -10000), r"as_type\('float'\)"),
    ],
)
def test_a_mask_whose_values_belie_its_dtype_raises(mask, remedy):
    with pytest.raises(ValueError, match=f"attention: .*{remedy}"):
        both_ways(operands(SHORT), mask=mask())


def test_a_parameter_of_zeros_and_ones_is_added():
    bias = place(KEEP)
    bias.stores_grad = True
    assert_matches(both_ways(operands(SHORT), mask=bias), operands(SHORT), mask=KEEP)


@pytest.mark.parametrize("tokens", [SHORT, LONG])
def test_a_query_that_sees_no_key_gives_zeros(tokens):
    keep = np.ones((tokens, tokens), bool)
    keep[3], keep[5, : tokens - 1] = False, False
    for mask in keep, np.where(keep, 0, -np.inf):
        y, dq, *_ = results = both_ways(operands(tokens), mask=mask)
        assert not y[:, :, 3].any()
        assert not dq[:, :, 3].any()
        assert_matches(results, operands(tokens), keep=keep)


@pytest.mark.parametrize("tokens", [SHORT, LONG])
def test_a_row_under_the_least_float_weighs_its_keys_alike(tokens):
    arrays, mask = operands(tokens), np.zeros((tokens, 1))
    mask[3] = np.finfo(np.float32).min
    y, _, _, dv = both_ways(arrays, mask=mask)
    arrays[0][:, :, 3] = 0
    expected = reference(*arrays[:3])
    oracle.assert_close(y, expected.output)
    oracle.assert_close(dv, expected.pullback(oracle.terms(arrays[3]))[2])


def test_scores_beyond_the_range_of_exp_stay_exact():
    arrays = operands(LONG)
    ramp = np.linspace(-3000, 3000, LONG, dtype=np.float32).round()
    for mask in ramp, -ramp:
        assert_matches(both_ways(arrays, mask=mask / 8), arrays, mask=mask / 8)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("tokens", "key"), [(SHORT, 7), (LONG, 7), (LONG, LONG - 1)])
def test_a_bad_score_spoils_its_own_query(bad, tokens, key):
    mask = np.zeros((2, 1, tokens, tokens))
    mask[1, 0, 4, key] = bad
    y, dq, dk, _ = both_ways(operands(tokens), mask=mask)
    for result in y, dq:
        assert np.isnan(result[1, :, 4]).all()
        result[1, :, 4] = 0
        assert np.isfinite(result).all()
    assert np.isnan(dk[1]).any()
    assert np.isfinite(dk[0]).all()


@pytest.mark.parametrize(("tokens", "causal"), [(SHORT, False), (LONG, False), (LONG, True)])
@pytest.mark.parametrize("ratio", [0.3, 1])
def test_dropout_draws_what_the_function_does(tokens, causal, ratio):
    dev, arrays = get_device(threads=5), operands(tokens, (1, 2))
    dev.SetRandSeed(3)
    factors = np.asarray(autograd.dropout(tensor.ones((1, 2, tokens, tokens), dev), ratio))
    after = np.asarray(autograd.dropout(tensor.ones((64,), dev)))
    dev.SetRandSeed(3)
    with pytest.raises(ValueError, match="broadcast"):
        both_ways(arrays, dev, dropout=ratio, mask=np.zeros(tokens + 1))
    results = both_ways(arrays, dev, dropout=ratio, causal=causal)
    assert_matches(results, arrays, factors=factors, causal=causal)
    assert np.array_equal(autograd.dropout(tensor.ones((64,), dev)), after)


def test_eval_mode_drops_nothing():
    arrays, autograd.training = operands(SHORT), False
    assert_matches([autograd.attention(*map(place, arrays[:3]), dropout=0.5)], arrays)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 6)),
        ((1, 2, 0, 4), (1, 2, 5, 4), (1, 2, 5, 6)),
        ((1, 2, 3, 4), (1, 2, 0, 4), (1, 2, 0, 6)),
        ((1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 0)),
    ],
)
def test_an_empty_axis_gives_zeros(q, k, v):
    xs = [place(np.ones(shape)) for shape in (q, k, v, (q[2], k[2]))]
    xs[3] *= 2
    y = autograd.attention(*xs[:3], mask=xs[3], dropout=0.5)
    assert np.array_equal(y, np.zeros((*q[:3], v[3])))
    for x, dx in zip(xs, autograd.grad(y, xs), strict=True):
        assert np.array_equal(dx, np.zeros(x.shape))


@pytest.mark.parametrize(
    ("shapes", "options", "error", "words"),
    [
        ([(4,), (5, 4), (5, 4)], {}, ValueError, r"\(4,\)"),
        ([(3, 4), (5, 6), (5, 4)], {}, ValueError, r"\(5, 6\)"),
        ([(3, 4), (5, 4), (6, 4)], {}, ValueError, r"\(6, 4\)"),
        ([(3, 0), (5, 0), (5, 4)], {}, ValueError, "at least 1"),
        ([(4, 3, 4), (2, 5, 4), (2, 5, 4)], {}, ValueError, r"\(4, 3, 4\) and \(2, 5, 4\)"),
        ([(3, 4)] * 3, {"mask": np.zeros((2, 3, 3))}, ValueError, r"\(2, 3, 3\)"),
        ([(3, 4)] * 3, {"mask": np.zeros((3, 4))}, ValueError, r"\(3, 4\) must broadcast"),
        ([(3, 4)] * 3, {"mask": ["causal"]}, TypeError, "dtype"),
        ([(3, 4)] * 3, {"mask": True}, TypeError, "mask.*True"),
        ([(3, 4)] * 3, {"dropout": 1.5}, ValueError, "dropout.*1.5"),
        ([(3, 4)] * 3, {"scale": 1e39}, ValueError, "scale.*1e.39"),
        ([(3, 4)] * 3, {"causal": "yes"}, TypeError, "causal.*yes"),
    ],
)
def test_bad_arguments_are_named(shapes, options, error, words):
    with pytest.raises(error, match=f"^attention: .*{words}"):
        autograd.attention(*(place(np.ones(shape)) for shape in shapes), **options)


def test_integers_and_arrays_are_refused():
    x = place(np.ones((3, 4)))
    for bad in np.ones((3, 4)), place(np.ones((3, 4), int)):
        with pytest.raises(TypeError, match=r"^attention: "):
            autograd.attention(x, bad, x)


def prepared(tokens, heads, threads):
    """The two kernels."""
    xs, op, kernels = (*[Spec((1, heads, tokens, 64))] * 3, Spec(())), Attention(), []
    for _ in range(2):
        ys, request = describe(op, xs)
        layouts = [*map(plain_layout, xs)]
        kernels.append(_core.prepare(get_device(threads=threads)._native, request, layouts))
        xs, op = (*xs, *ys, ys[0]), Attention().backward([True] * 3)
    return kernels


def test_one_head_has_work_for_every_thread():
    assert [kernel.tasks >= 64 for kernel in prepared(4096, 1, 64)] == [True, True]


def test_only_the_heads_that_are_left_over_are_shared():
    assert prepared(196, 192, 56)[1].tasks == 3 * 56 + 2 * 24


@pytest.mark.parametrize(("causal", "heads"), [(False, 1), (True, 1), (False, 17), (True, 19)])
def test_threads_that_share_a_head_repeat_their_sums(causal, heads):
    dev, arrays = guarded_device(threads=16), operands(520 if heads == 1 else 150, (1, heads))
    results = both_ways(arrays, dev, causal=causal)
    assert_matches(results, arrays, causal=causal)
    for again, result in zip(both_ways(arrays, dev, causal=causal), results, strict=True):
        assert np.array_equal(again, result)


def test_memory_is_linear_in_the_tokens():
    def held(tokens):
        kernels = prepared(tokens, 2, 4)
        return sum(k.scratch + sum(x.bytes for x in k.inputs + k.outputs) for k in kernels)

    assert held(65536) <= 4 * held(16384)


def test_only_short_sequences_keep_their_weights():
    def kept(tokens):
        with _debug.trace() as steps:
            both_ways(operands(tokens))
        return any(shape[-1] >= tokens for shape in steps[-1].shapes if shape)

    assert [kept(SHORT), kept(LONG)] == [True, False]
