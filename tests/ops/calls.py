"""One call of an op, described briefly enough to print and to run again."""

from dataclasses import dataclass, field

import numpy as np

import oracle

LAYOUTS = ("plain", "channels_last", "blocked8", "blocked16", "preferred")
KERNELS = ("auto", "onednn")


def _labels(rng, shape, classes, ignored=None):
    labels = rng.integers(classes, size=shape)
    if ignored is not None:
        labels[rng.random(shape) < 0.3] = ignored
        labels.flat[0] = (ignored + 1) % classes
    return labels


def _one_hot(rng, shape):
    labels = rng.integers(shape[1], size=(shape[0], *shape[2:]))
    return np.moveaxis(np.eye(shape[1], dtype=int)[labels], -1, 1)


_FILLS = {
    "normal": lambda rng, shape, mean=0.0, std=1.0: rng.normal(mean, std, shape),
    "uniform": lambda rng, shape, low, high: rng.uniform(low, high, shape),
    "nonzero": lambda rng, shape: rng.uniform(0.3, 3, shape) * rng.choice([-1, 1], shape),
    "ties": lambda rng, shape: rng.integers(-2, 2, shape).astype(float),
    "quarters": lambda rng, shape: rng.integers(-12, 12, shape) / 4,
    "halves": lambda rng, shape: rng.choice([-2, -0.5, 1, 1.5], shape),
    "indices": lambda rng, shape, extent: rng.integers(-extent, extent, shape),
    "labels": _labels,
    "one_hot": _one_hot,
}


@dataclass(frozen=True)
class Input:
    """A tensor argument; `fill` is a key of `_FILLS`, then that function's arguments."""

    shape: tuple
    fill: tuple = ("normal",)
    differentiable: bool = True

    def sample(self, rng, precision):
        values = np.asarray(_FILLS[self.fill[0]](rng, self.shape, *self.fill[1:]))
        if values.dtype.kind == "i":
            return values.astype(np.int32)
        return oracle.round_to(precision, values)


@dataclass(frozen=True)
class Call:
    """Positional arguments, of which the `Input`s become tensors, and keyword arguments."""

    arguments: tuple
    options: dict = field(default_factory=dict)

    def sample(self, rng, precision="float32"):
        return [a.sample(rng, precision) if isinstance(a, Input) else a for a in self.arguments]

    def differentiable(self):
        """The positions of the arguments that have a gradient."""
        return [
            i for i, a in enumerate(self.arguments) if isinstance(a, Input) and a.differentiable
        ]


def widened(arguments):
    """The arguments as the oracle takes them."""
    return [a.astype(np.float64) if isinstance(a, np.ndarray) else a for a in arguments]


def sample_dy(result, rng, precision="float32"):
    """A random dy, zero wherever rounding alone could change the branch that an output takes."""
    dy = oracle.round_to(precision, rng.normal(0.1, 1, result.output.value.shape))
    return np.where(result.clearance > 3 * oracle.TOLERANCE[precision], dy, np.float32(0))
