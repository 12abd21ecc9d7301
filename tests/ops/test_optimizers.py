"""The optimizers against float64, over several updates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kancil import autograd, opt
from kancil.tensor import to_numpy
from ops.calls import KERNELS, LAYOUTS
from ops.draws import SHAPES
from ops.harness import get_device, place
from oracle import Terms, assert_close, convolution, optimizers, terms

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]

VARIANTS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.5, "dampening": 0.3}),
    ("Adam", {}),
    ("Adam", {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-2}),
    ("AdamW", {}),
    ("RMSProp", {}),
    ("RMSProp", {"rho": 0.5, "epsilon": 0.3}),
    ("AdaGrad", {"epsilon": 0.3}),
]
COMMON = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.1, 0.5]),
        "weight_decay": st.sampled_from([0, 0.2]),
        "accumulate": st.integers(1, 3),
        "clip_norm": st.sampled_from([None, 0.5, 10.0, 1e6]),
    }
)


def parameter(values, dev=None, layout="plain"):
    param = place(values, dev, layout)
    param.stores_grad = True
    return param


def linear_loss(params, slopes):
    """A loss whose gradients are `slopes`."""
    first, *others = (
        autograd.reduce_sum(p * s).reshape((1,)) for p, s in zip(params, slopes, strict=True)
    )
    return sum(others, first)


def assert_moved_alike(param, start, expected):
    """Bounds the error by the distance moved, and by the rounding of the parameter itself."""
    moved = expected - start
    assert_close(to_numpy(param) - start, Terms(moved, moved**2 + (start * 2e-3) ** 2))


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@settings(max_examples=15)
@given(
    common=COMMON,
    shapes=st.lists(SHAPES, min_size=1, max_size=3),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
)
def test_updates_agree_with_float64(name, options, common, shapes, layouts):
    rng = np.random.default_rng(0)

    def sample():
        return [rng.normal(size=shape).astype("f4").astype("f8") for shape in shapes]

    starts = sample()
    params = [parameter(start, layout=layouts[0]) for start in starts]
    optimizer = getattr(opt, name)(**options, **common)
    reference = getattr(optimizers, name)([s.copy() for s in starts], **options, **common)
    for _ in range(3 * common["accumulate"] + 1):
        slopes = sample()
        optimizer(linear_loss(params, [place(s, layout=layouts[1]) for s in slopes]))
        reference(slopes)
        for triple in zip(params, starts, reference.params, strict=True):
            assert_moved_alike(*triple)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("name", "options"), VARIANTS[1::3], ids=str)
@pytest.mark.parametrize(("shape", "group"), [((20, 18, 3, 3), 1), ((18, 1, 3, 3), 18)], ids=str)
def test_a_convolution_sees_each_update_of_its_weight(shape, group, name, options, kernels):
    """Its gradient arrives in the kernel's own layout, and any packed copy must be renewed."""
    rng, dev = np.random.default_rng(0), get_device(kernels)
    start = rng.normal(size=shape).astype("f4").astype("f8")
    options = {**options, "lr": 0.5, "accumulate": 2, "clip_norm": 50.0, "weight_decay": 0.1}
    W, optimizer = parameter(start, dev), getattr(opt, name)(**options)
    reference = getattr(optimizers, name)([start.copy()], **options)
    for batch in (2, 3, 2, 2, 1, 2):
        x = rng.normal(size=(batch, 18, 8, 8))
        expected = convolution.conv(x, reference.params[0], group=group)
        y = autograd.conv(place(x, dev), W, group=group)
        assert_close(to_numpy(y), expected.output)
        dy = rng.normal(size=y.shape)
        optimizer(linear_loss([y], [place(dy, dev)]))
        reference([expected.pullback(terms(dy))[1].value])
        assert_moved_alike(W, start, reference.params[0])


@pytest.mark.parametrize(
    ("name", "options", "peer", "peer_options"),
    [
        ("AdamW", {}, "AdamW", {}),
        ("RMSProp", {"epsilon": 0, "rho": 0.8}, "RMSprop", {"eps": 0, "alpha": 0.8}),
        ("AdaGrad", {"epsilon": 0.3}, "Adagrad", {"eps": 0, "initial_accumulator_value": 0.3}),
        ("SGD", {"momentum": 0.9}, "SGD", {"momentum": 0.9}),
        ("Adam", {}, "Adam", {}),
    ],
    ids=str,
)
def test_groups_agree_with_pytorchs(name, options, peer, peer_options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    groups = {"head.*": {"lr_scale": 3, "weight_decay": 0.5}, "*.b": {"weight_decay": 0}}
    meant = {"body.W": (0.1, 0.2), "body.b": (0.1, 0), "head.W": (0.3, 0.5), "head.b": (0.3, 0)}
    starts = rng.normal(size=(len(meant), 19)).astype("f4").astype("f8")
    ours, theirs, peer_groups = [], [], []
    for start, (key, (lr, decay)) in zip(starts, meant.items(), strict=True):
        ours.append(parameter(start))
        ours[-1].name = key
        theirs.append(torch.tensor(start, requires_grad=True))
        peer_groups.append({"params": theirs[-1:], "lr": lr, "weight_decay": decay})
    optimizer = getattr(opt, name)(0.1, weight_decay=0.2, groups=groups, **options)
    reference = getattr(torch.optim, peer)(peer_groups, **peer_options)
    for slopes in rng.normal(size=(5, *starts.shape)):
        optimizer(linear_loss(ours, [place(slope) for slope in slopes]))
        for p, slope in zip(theirs, slopes, strict=True):
            p.grad = torch.tensor(slope)
        reference.step()
    for p, start, q in zip(ours, starts, theirs, strict=True):
        assert_moved_alike(p, start, q.detach().numpy())


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSProp", "AdaGrad"])
def test_without_epsilon_a_zero_gradient_moves_nothing_and_nan_still_spreads(name):
    param = parameter(np.ones(2))
    getattr(opt, name)(epsilon=0, weight_decay=0)(linear_loss([param], [place([0, np.nan])]))
    np.testing.assert_array_equal(to_numpy(param), [1, np.nan])


def test_clipping_a_zero_gradient_changes_nothing():
    param = parameter(np.ones(5))
    opt.SGD(lr=0.1, clip_norm=1.0)(linear_loss([param], [place(np.zeros(5))]))
    assert (to_numpy(param) == 1).all()


def test_clipping_survives_a_gradient_whose_square_overflows():
    param = parameter(np.zeros(2))
    opt.SGD(lr=1.0, clip_norm=5.0)(linear_loss([param], [place([3e25, 4e25])]))
    assert_close(to_numpy(param), [-3, -4])


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("SGD", "momentum", -0.5),
        ("SGD", "weight_decay", -0.5),
        ("SGD", "accumulate", 0),
        ("Adam", "clip_norm", -0.5),
        ("Adam", "beta_1", 1.5),
        ("AdamW", "weight_decay", -0.5),
        ("RMSProp", "rho", 1.5),
        ("AdaGrad", "epsilon", -0.5),
    ],
)
def test_a_bad_option_is_named(name, option, value):
    with pytest.raises(ValueError, match=f"{option}.*{value}"):
        getattr(opt, name)(**{option: value})
