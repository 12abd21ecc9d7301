"""The oracle against PyTorch in float64, and the error bound against errors it must catch."""

import hypothesis
import numpy as np
import pytest

import oracle
from ops.calls import sample_dy, widened
from ops.table import ROWS
from oracle import optimizers

TOLERANCE = 1e-9


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_op_agrees_with_pytorch(row, torch):
    from ops.peers import PEERS

    peer = PEERS.get(row.name) or PEERS[row.reference.__name__]

    @hypothesis.settings(max_examples=min(6 * row.share, 40))
    @hypothesis.given(row.calls)
    def compare(call):
        rng = np.random.default_rng(0)
        values = widened(call.sample(rng))
        expected = row.reference(*values, **call.options)
        dy = sample_dy(expected, rng).astype(np.float64)
        arguments = [torch.tensor(v) if isinstance(v, np.ndarray) else v for v in values]
        leaves = {i: arguments[i].requires_grad_() for i in call.differentiable()}
        y = peer(*arguments, **call.options)
        oracle.assert_close(y.detach(), expected.output, TOLERANCE, "output")
        y.backward(torch.tensor(dy))
        gradients = expected.pullback(oracle.terms(dy))
        for i, leaf in leaves.items():
            oracle.assert_close(leaf.grad, gradients[i], TOLERANCE, f"gradient {i}")
        for i, updated in expected.updates.items():
            oracle.assert_close(arguments[i], updated, TOLERANCE, f"argument {i}")

    compare()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {}),
    ],
)
def test_optimizer_agrees_with_pytorch(name, options, torch):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape) for shape in [(3, 4), (5,)]]
    theirs = [torch.tensor(p, requires_grad=True) for p in params]
    options = {"lr": 0.1, "weight_decay": 0.05, **options}
    ours = getattr(optimizers, name)(params, accumulate=2, clip_norm=2.5, **options)
    peer = getattr(torch.optim, name)(theirs, **options)
    for _ in range(6):
        peer.zero_grad()
        for _ in range(2):
            gradients = [rng.normal(size=p.shape) for p in params]
            ours(gradients)
            torch.autograd.backward(theirs, [torch.tensor(g / 2) for g in gradients])
        torch.nn.utils.clip_grad_norm_(theirs, 2.5)
        peer.step()
    for p, q in zip(params, theirs, strict=True):
        oracle.assert_close(q.detach(), p, 1e-6)


def test_rounding_to_bfloat16_agrees_with_pytorch(torch):
    halfway = 1 + np.arange(8) / 256
    x = np.concatenate([np.random.default_rng(0).normal(size=1000), halfway]).astype(np.float32)
    assert np.array_equal(oracle.round_to("bfloat16", x), torch.tensor(x).bfloat16().float())


def test_bound_follows_the_terms_of_a_sum_that_cancels():
    zero = oracle.arithmetic.matmul(np.array([[3.0, 2.0]]), np.array([[2.0], [-3.0]])).output
    allowed = 1e-4 * np.hypot(6, 6)
    oracle.assert_close([[0.99 * allowed]], zero)
    with pytest.raises(AssertionError, match="exceeds"):
        oracle.assert_close([[1.01 * allowed]], zero)


@pytest.mark.parametrize("wrong", [0.0, np.nan, np.inf])
def test_bound_catches_one_wrong_element_in_a_million(wrong):
    actual = np.ones((1000, 1000))
    actual[3, 7] = wrong
    with pytest.raises(AssertionError, match=r"element \(3, 7\)"):
        oracle.assert_close(actual, np.ones((1000, 1000)))


def test_bound_does_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        oracle.assert_close(np.ones(1), np.ones(3))
