"""A run's epochs: each is trained, evaluated, saved and reported."""

import time
import warnings
from contextlib import suppress
from dataclasses import dataclass

from tqdm import tqdm

from kancil import data, device, model
from kancil._cli import loop
from kancil._cli.history import History
from kancil._cli.run_folder import RunFolder
from kancil._cli.seen import Seen
from kancil._cli.text import printable
from kancil._ranks import World

_SECONDS_BETWEEN_PICTURES = 60


@dataclass
class Training:
    """All ranks hold the same model at an epoch's end, and rank 0 saves it and prints."""

    net: model.Model
    dev: device.Device
    job: World
    batches: data.Batches
    held_batches: data.Batches
    held: data.Dataset
    folder: RunFolder | None
    history: History
    seen: Seen

    def run(self, epochs: int, lr: float) -> None:
        net, dev, job, history = self.net, self.dev, self.job, self.history
        folder = self.folder if job.rank == 0 else None
        done = self.batches.epoch = len(history)
        if folder and done:  # a kill may have come between the checkpoint and the rest
            folder.derive(net, history, self.held, self.seen)
        rates = loop.learning_rates(lr, epochs * len(self.batches), done * len(self.batches))
        began = drawn = time.perf_counter()
        for epoch in range(done + 1, epochs + 1):
            title = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}"
            score, speed = loop.train_epoch(net, self.batches, rates, dev, job, title)
            loop.settle_statistics(net, self.batches, dev, job)
            held, guesses = loop.evaluate(net, self.held_batches, len(self.held), dev, job)
            history.add(score, held, guesses)
            if folder:
                folder.save(net, history, self.seen)
                folder.derive(net, history, self.held, self.seen)
            now = time.perf_counter()
            left = tqdm.format_interval((now - began) / (epoch - done) * (epochs - epoch))
            self._say(
                f"{title}  loss {score.loss:.4f}  held-out {held.accuracy:7.2%}  "
                f"{speed:,.0f} images/s" + f"  {left} left" * (epoch < epochs)
            )
            if folder and epoch < epochs and now - drawn > _SECONDS_BETWEEN_PICTURES:
                drawn = now
                with suppress(ImportError):
                    folder.draw(history, self.held)
        seconds = time.perf_counter() - began
        if folder:
            try:
                folder.draw(history, self.held)
            except ImportError as error:
                warnings.warn(f"no pictures: {error}, then add --resume", stacklevel=1)
            self._say(
                f"Best:   epoch {history.best}, {self._result(history.best)}, "
                f"in {printable(folder.best)}"
            )
        self._say(f"Held-out accuracy: {self._result(epochs)} after {seconds:.1f} s")

    def _result(self, epoch: int) -> str:
        count = len(self.held)
        correct = round(float(self.history.metrics[epoch - 1, 3]) * count)
        return f"{correct / count:.2%} ({correct:,} of {count:,})"

    def _say(self, line: str) -> None:
        if self.job.rank == 0:
            print(line, flush=True)
