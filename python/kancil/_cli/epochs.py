"""A run's epochs: each is trained, evaluated, saved and reported."""

import time
import warnings
from contextlib import suppress

from tqdm import tqdm

from kancil._cli import loop
from kancil._cli.history import History
from kancil._cli.run_folder import RunFolder
from kancil._cli.task import Task
from kancil._cli.text import printable, rate

_SECONDS_BETWEEN_PICTURES = 60


def run_epochs(task: Task, folder: RunFolder | None, history: History) -> None:
    """All ranks hold the same model at an epoch's end, and rank 0 saves it and prints."""
    args, batches, job = task.args, task.batches, task.job
    epochs, done = args.epochs, len(history)
    if done < epochs:
        task.prepare(folder.path if folder else None)
    folder, batches.epoch = folder if job.rank == 0 else None, done

    def say(line: str) -> None:
        if job.rank == 0:
            print(line, flush=True)

    if folder and done:  # a kill may have come between the checkpoint and the rest
        folder.derive(task, history)
    rates = loop.learning_rates(args.lr, args.steps or epochs * len(batches), done * len(batches))
    began = drawn = time.perf_counter()
    for epoch in range(done + 1, epochs + 1):
        title = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}"
        score, speed = loop.train_epoch(task, rates, title)
        loop.settle_statistics(task.net, batches, task.dev, job)
        held, guesses = task.evaluate()
        history.add(score, held, guesses)
        if folder:
            folder.save(task, history)
            folder.derive(task, history)
        now = time.perf_counter()
        left = tqdm.format_interval((now - began) / (epoch - done) * (epochs - epoch))
        say(
            f"{title}  loss {score.loss:.4f}  {task.scored_on.lower()} "
            f"{task.shown(held.metric):>7}  {rate(speed)} {task.unit}/s"
            + f"  {left} left"
            * (epoch < epochs)
        )
        if folder and epoch < epochs and now - drawn > _SECONDS_BETWEEN_PICTURES:
            with suppress(ImportError):
                folder.draw(task, history)
            drawn = time.perf_counter() + 10 * (time.perf_counter() - now)
    seconds = time.perf_counter() - began
    if job.rank == 0:
        task.conclude(history)
    if folder:
        try:
            folder.draw(task, history)
        except ImportError as error:
            warnings.warn(f"no pictures: {error}, then add --resume", stacklevel=1)
        best = task.result(history, history.best)
        say(f"Best:   epoch {history.best}, {best}, in {printable(folder.best)}")
    say(f"{task.scored_on} {task.metric}: {task.result(history, epochs)} after {seconds:.1f} s")
