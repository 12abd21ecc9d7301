"""What a classifier is asked for: a class, several labels, or numbers."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import autograd, data, device, model, tensor
from kancil._cli import loop
from kancil._cli.classify.per_class import per_class
from kancil._cli.history import Score
from kancil._ranks import World
from kancil.models._base import Network
from kancil.tensor import Tensor

Array = NDArray[Any]


class Objective(ABC):
    metric: str
    column: str
    noun: str  # for an output

    def adapt(self, net: model.Model, count: int, dev: device.Device) -> model.Model:
        """Makes a network of `count` outputs train on this."""
        return net

    def fit(self, net: model.Model, labels: Array) -> None:  # noqa: B027
        """Sets what the network takes from the training labels."""

    @abstractmethod
    def tally(self, out: Array, labels: Array) -> Array: ...

    @abstractmethod
    def score(self, sums: Array) -> float: ...

    @abstractmethod
    def losses(self, net: model.Model, out: Array, labels: Array) -> Array:
        """One for each image."""

    def guesses(self, out: Array) -> Array:
        return out.astype(np.float32)

    @abstractmethod
    def rows(self, names: Sequence[str], labels: Array, guesses: Array) -> list[dict[str, Any]]:
        """How each class, label or number fared."""

    def evaluate(
        self, net: model.Model, batches: data.Batches, count: int, dev: device.Device, job: World
    ) -> tuple[Score, Array]:
        """Also returns the guesses for each of the data set's `count` images."""
        net.eval()
        totals: Any = 0
        nothing = np.zeros((0, batches._dataset.num_classes))
        parts = [(nothing, batches._dataset.labels[:0])]  # a rank may have no image
        mine = []
        with loop.progress(batches, "Evaluating", job) as bar:
            for out, labels in itertools.chain(parts, ((outputs(net, x, dev), y) for x, y in bar)):
                totals += np.r_[self.losses(net, out, labels).sum(), self.tally(out, labels)]
                mine.append(self.guesses(out))
        guesses = np.zeros((count, *mine[0].shape[1:]), mine[0].dtype)
        guesses[job.rank :: job.size] = np.concatenate(mine)
        job.sum(totals, "the held-out metrics")
        return Score(totals[0] / count, self.score(totals[1:])), job.sum(guesses, "the guesses")


def outputs(net: model.Model, images: Array, dev: device.Device) -> NDArray[np.float64]:
    y = net(tensor.from_numpy(images, dev))
    scores = np.asarray(y[0] if isinstance(y, list) else y, np.float64)
    if not np.isfinite(scores).all():
        raise ValueError("the scores are not finite, so training diverged; try a lower --lr")
    return scores


def log_probabilities(out: Array) -> Array:
    below = out - out.max(axis=1, keepdims=True)
    return below - np.log(np.exp(below).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]


class Classes(Objective):
    metric, column, noun = "accuracy", "accuracy", "logits"

    def tally(self, out: Array, labels: Array) -> Array:
        return np.array([(out.argmax(1) == labels).sum(), len(labels)])

    def score(self, sums: Array) -> float:
        return float(sums[0] / sums[1])

    def losses(self, net: model.Model, out: Array, labels: Array) -> Array:
        return -log_probabilities(out)[np.arange(len(labels)), labels]

    def guesses(self, out: Array) -> Array:
        return out.argmax(1).astype(np.int32)  # type: ignore[no-any-return]

    def rows(self, names: Sequence[str], labels: Array, guesses: Array) -> list[dict[str, Any]]:
        return per_class(names, labels, guesses)


class Several(Objective):
    """A label is given if its probability is above a half. F1 is over all labels together."""

    metric, column, noun = "F1", "f1", "logits"

    def adapt(self, net: model.Model, count: int, dev: device.Device) -> model.Model:
        vars(net)["loss"] = autograd.bce_with_logits
        return net

    def fit(self, net: model.Model, labels: Array) -> None:
        if labels.min() < 0 or labels.max() > 1:
            raise ValueError(
                f"several labels must be from 0 to 1, not {labels.min():g} to {labels.max():g}"
            )

    def tally(self, out: Array, labels: Array) -> Array:
        given, true = out > 0, labels > 0.5
        return np.array([2 * (given & true).sum(), given.sum() + true.sum()])

    def score(self, sums: Array) -> float:
        return float(sums[0] / sums[1]) if sums[1] else 1.0

    def losses(self, net: model.Model, out: Array, labels: Array) -> Array:
        return (np.logaddexp(0, out) - out * labels).mean(1)  # type: ignore[no-any-return]

    def rows(self, names: Sequence[str], labels: Array, guesses: Array) -> list[dict[str, Any]]:
        return [
            {"label": name, "images": int((y > 0.5).sum()), "f1": self.score(self.tally(out, y))}
            for name, out, y in zip(names, guesses.T, labels.T, strict=True)
        ]


class Numbers(Objective):
    """The head learns standardized numbers, and the network gives them in the table's units."""

    metric, column, noun = "R²", "r2", "numbers"

    def adapt(self, net: model.Model, count: int, dev: device.Device) -> model.Model:
        return _Scaled(net, count, dev)

    def fit(self, net: Any, labels: Array) -> None:
        net.centre.copy_from_numpy(labels.mean(0, float))
        net.spread.copy_from_numpy(np.where(np.ptp(labels, 0), labels.std(0, float), 1))

    def tally(self, out: Array, labels: Array) -> Array:
        y = labels.astype(float)
        return np.concatenate([x.sum(0) for x in (np.ones_like(y), y, y * y, (out - y) ** 2)])

    def score(self, sums: Array) -> float:
        """The mean over the columns. One that is constant counts as 0."""
        count, total, squares, errors = sums.reshape(4, -1)
        variation = squares - total**2 / count
        varies = variation > 1e-14 * squares
        return float(np.mean(varies * (1 - errors / np.where(varies, variation, 1))))

    def losses(self, net: Any, out: Array, labels: Array) -> Array:
        return (((out - labels) / net.spread.numpy()) ** 2).mean(1)  # type: ignore[no-any-return]

    def rows(self, names: Sequence[str], labels: Array, guesses: Array) -> list[dict[str, Any]]:
        return [
            {
                "number": name,
                "mean_absolute_error": float(np.abs(out - y).mean()),
                "r2": self.score(self.tally(out[:, None], y[:, None])),
            }
            for name, out, y in zip(names, guesses.T, labels.T, strict=True)
        ]


class _Scaled(Network):
    centre: Tensor
    spread: Tensor

    def __init__(self, body: model.Model, count: int, dev: device.Device) -> None:
        self.body = body
        for name in "centre", "spread":
            self.register_buffer(name, tensor.ones((count,), dev))

    def forward(self, x: Tensor) -> Any:
        return self.body.forward(x) * self.spread + self.centre

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return autograd.mse_loss(out / self.spread, y / self.spread)


OBJECTIVES: dict[str | None, Objective] = {"multi": Several(), "numbers": Numbers()}
OBJECTIVES |= dict.fromkeys([None, "classes"], Classes())


def kind_of(labels: Array) -> str:
    if labels.dtype.kind != "f":
        return "classes"
    return "multi" if np.isin(labels, (0, 1)).all() else "numbers"
