"""The training and evaluation loops. Every rank runs them on its share, and gets the totals."""

import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from kancil import autograd, data, device, layer, model, tensor
from kancil._ranks import World

_WARM_UP_SHARE = 0.2
_LOG_SECONDS = 60
# Running statistics keep 0.9 of their past at each step, so a short epoch leaves them stale.
_SHORT_EPOCH, _FRESH_BATCHES = 20, 10


class Score(NamedTuple):
    loss: float
    accuracy: float


def learning_rates(peak: float, steps: int, first: int = 0) -> Iterator[float]:
    """A rate for each step from `first` on: straight up to `peak`, then straight down to 0."""
    rising = math.ceil(steps * _WARM_UP_SHARE)
    for step in range(first, steps):
        yield peak * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def train_epoch(
    net: model.Model,
    batches: data.Batches,
    rates: Iterator[float],
    dev: device.Device,
    job: World,
    title: str,
) -> tuple[Score, float]:
    """Takes a step on each batch. Also returns the images per second."""
    net.train()
    totals, began = np.zeros(3), time.perf_counter()
    with _progress(batches, title, job) as bar:
        for images, labels in bar:
            net.optimizer.lr = next(rates)
            out, loss = net(tensor.from_numpy(images, dev), tensor.from_numpy(labels, dev))
            correct = (tensor.to_numpy(out).argmax(axis=1) == labels).sum()
            totals += loss.item() * len(labels), correct, len(labels)
            if not math.isfinite(totals[0]):
                raise ValueError(f"training diverged: the loss is {totals[0]}; try a lower --lr")
            speed = job.size * totals[2] / (time.perf_counter() - began)
            bar.set_postfix_str(f"{speed:,.0f} images/s, loss {totals[0] / totals[2]:.4f}", False)
    loss, correct, seen = job.sum(totals, "the training metrics").tolist()
    return Score(loss / seen, correct / seen), seen / (time.perf_counter() - began)


def settle_statistics(
    net: model.Model, batches: data.Batches, dev: device.Device, job: World
) -> None:
    """Makes batch norm's running statistics fit the weights, and be the same on every rank."""
    norms = [x for x in net._descendants() if isinstance(x, layer.BatchNorm2d)]
    statistics = [(t, x.momentum) for x in norms for t in (x.running_mean, x.running_var)]
    if statistics and len(batches) < _SHORT_EPOCH:
        for t, _ in statistics:
            t.set_value(0.0)
        batches.epoch -= 1  # the last epoch's images again
        with autograd.no_grad():
            for images, _ in itertools.islice(batches, _FRESH_BATCHES):
                net.forward(tensor.from_numpy(images, dev))
        for t, momentum in statistics:
            weight = 1 - (1 - momentum) ** min(len(batches), _FRESH_BATCHES)
            t.copy_from_numpy(tensor.to_numpy(t) / weight)
    if job.size > 1:
        for t, _ in statistics:
            t.copy_from_numpy(job.sum(tensor.to_numpy(t) / job.size, t.name))


def log_probabilities(
    net: model.Model, images: NDArray[np.float32], dev: device.Device
) -> NDArray[np.float64]:
    scores = tensor.to_numpy(net(tensor.from_numpy(images, dev))).astype(np.float64)
    if not np.isfinite(scores).all():
        raise ValueError("the scores are not finite, so training diverged; try a lower --lr")
    scores -= scores.max(axis=1, keepdims=True)
    result: NDArray[np.float64] = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return result


def evaluate(
    net: model.Model, batches: data.Batches, count: int, dev: device.Device, job: World
) -> tuple[Score, NDArray[np.int32]]:
    """Also returns the best class of each of the data set's `count` images."""
    net.eval()
    totals, mine = np.zeros(2), []
    with _progress(batches, "Evaluating", job) as bar:
        for images, labels in bar:
            logs = log_probabilities(net, images, dev)
            best = logs.argmax(axis=1)
            totals += -logs[np.arange(len(labels)), labels].sum(), (best == labels).sum()
            mine += best.tolist()
    guesses = np.zeros(count, np.int32)
    guesses[job.rank :: job.size] = mine
    loss, correct = job.sum(totals, "the held-out metrics").tolist()
    return Score(loss / count, correct / count), job.sum(guesses, "the held-out guesses")


def _progress(batches: data.Batches, title: str, job: World) -> "tqdm[Any]":
    """A bar on a terminal. A log gets a whole line, once a minute."""
    if sys.stderr.isatty():
        form = "{l_bar}{bar}| {remaining} left{postfix}"
        return tqdm(batches, title, leave=False, disable=job.rank > 0, delay=0.2, bar_format=form)
    return _Logged(
        batches,
        title,
        leave=False,
        disable=job.rank > 0,
        delay=_LOG_SECONDS,
        mininterval=_LOG_SECONDS,
        maxinterval=math.inf,
        bar_format="{desc}: {percentage:.0f}%, {remaining} left{postfix}",
    )


class _Logged(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # it is empty when the bar is to be wiped
            print(self, file=sys.stderr, flush=True)
