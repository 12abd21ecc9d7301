"""The training loop. Every rank runs it on its share, and gets the totals."""

import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from kancil import autograd, device, layer, model, tensor
from kancil._cli.history import Score
from kancil._cli.task import Batches, Task
from kancil._cli.text import rate
from kancil._ranks import World

_WARM_UP_SHARE = 0.2
_LOG_SECONDS = 60
# Running statistics keep 0.9 of their past at each step, so a short epoch leaves them stale.
_SHORT_EPOCH, _FRESH_BATCHES = 20, 10


def learning_rates(peak: float, steps: int, first: int = 0) -> Iterator[float]:
    """A rate for each step from `first` on: straight up to `peak`, then straight down to 0."""
    rising = math.ceil(steps * _WARM_UP_SHARE)
    for step in range(first, steps):
        yield peak * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def train_epoch(task: Task, rates: Iterator[float], title: str) -> tuple[Score, float]:
    """Takes a step on each batch, while there are rates. Also returns the samples per second."""
    net, job = task.net.train(), task.job
    totals: Any = 0
    began = time.perf_counter()
    with progress(task.batches, title, job) as bar:
        for (inputs, targets), net.optimizer.lr in zip(bar, rates, strict=False):
            out, loss = net(*(tensor.from_numpy(x, task.dev) for x in (inputs, targets)))
            if not math.isfinite(value := loss.item()):
                raise ValueError(f"training diverged: the loss is {value}; try a lower --lr")
            totals += np.r_[value * len(inputs), len(inputs), task.tally(out, targets)]
            speed = f"{rate(job.size * totals[1] / (time.perf_counter() - began))} {task.unit}/s"
            bar.set_postfix_str(f"{speed}, loss {totals[0] / totals[1]:.4f}", False)
    loss, seen = job.sum(totals, "the training metrics")[:2].tolist()
    return Score(loss / seen, task.score(totals[2:])), seen / (time.perf_counter() - began)


def settle_statistics(net: model.Model, batches: Batches, dev: device.Device, job: World) -> None:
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


def progress(batches: Any, title: str, job: World) -> "tqdm[Any]":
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
