"""The training and evaluation loops."""

import math
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from kancil import data, device, model, tensor

_WARM_UP_SHARE = 0.2


def learning_rates(peak: float, steps: int, first: int = 0) -> Iterator[float]:
    """A rate for each step from `first` on: straight up to `peak`, then straight down to 0."""
    rising = math.ceil(steps * _WARM_UP_SHARE)
    for step in range(first, steps):
        yield peak * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def train_epoch(
    net: model.Model, batches: data.Batches, rates: Iterator[float], dev: device.Device, title: str
) -> tuple[float, float]:
    """Take a step on each batch. Returns the mean loss and the images per second."""
    net.train()
    total, seen, began = 0.0, 0, time.perf_counter()
    with _progress(batches, title) as bar:
        for images, labels in bar:
            net.optimizer.lr = next(rates)
            _, loss = net(tensor.from_numpy(images, dev), tensor.from_numpy(labels, dev))
            total += loss.item() * len(labels)
            seen += len(labels)
            if not math.isfinite(total):
                raise ValueError(f"training diverged: the loss is {total}; try a lower --lr")
            bar.set_postfix_str(f"loss {total / seen:.4f}", refresh=False)
    return total / seen, seen / (time.perf_counter() - began)


def count_correct(net: model.Model, batches: data.Batches, dev: device.Device) -> int:
    """The number of images whose best class is their label."""
    net.eval()
    correct = 0
    with _progress(batches, "Evaluating") as bar:
        for images, labels in bar:
            scores = tensor.to_numpy(net(tensor.from_numpy(images, dev)))
            correct += int((scores.argmax(axis=1) == labels).sum())
    return correct


def _progress(batches: data.Batches, title: str) -> "tqdm[Any]":
    # disable=None draws on a terminal only, so a log holds just the line of each epoch.
    return tqdm(batches, desc=title, unit="batch", leave=False, disable=None, delay=0.2)
