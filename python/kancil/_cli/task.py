"""What a kind of job gives the one training loop, and the commands that use its result."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from kancil import device, model
from kancil._cli.history import History, Score
from kancil._cli.run_folder import VERSION, VERSION_KEY, RunFolder
from kancil._cli.text import counted
from kancil._ranks import World
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil._cli.trained import Trained

Rows = Sequence[Sequence[object]]
CLASSES_SHOWN = 10


class Batches(Protocol):
    """This rank's (inputs, targets). They depend only on the seed and on `epoch`."""

    epoch: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]: ...


@dataclass
class Setup:
    args: argparse.Namespace
    dev: device.Device
    job: World
    earlier: RunFolder | None  # if it has a checkpoint to go on from
    resumed: dict[str, Any] | None  # its settings

    @property
    def version(self) -> int:
        return int(self.resumed[VERSION_KEY]) if self.resumed else VERSION

    def check(self, checksum: int) -> int:
        if self.resumed and self.resumed.get("data_checksum") != checksum:
            raise ValueError(f"{self.args.output} began with other training data than these")
        return checksum

    def named(self, classes: Sequence[str]) -> Sequence[str]:
        """The run's names for the data's classes, which may have been changed."""
        own = self.earlier.read_classes() if self.earlier else classes
        if len(own) != len(classes):
            raise ValueError(
                f"{self.args.output} names {len(own):,} classes, but its data have {len(classes):,}"
            )
        return own


class Task(ABC):
    """Making one reads and checks the data, and completes the settings."""

    metric: str  # its name, in a sentence. More is better
    columns: tuple[str, str, str, str]  # of the history
    unit, scored_on = "images", "Held-out"
    options: tuple[str, ...]  # the settings that only it takes

    net: model.Model
    batches: Batches
    checksum: int
    classes: Sequence[str]
    described: dict[str, Any]  # for preprocessing.json
    aux: dict[str, Any]  # for both checkpoints
    groups: dict[str, Any]  # for the optimizer

    def __init__(self, setup: Setup) -> None:
        self.args, self.dev, self.job = setup.args, setup.dev, setup.job
        self.aux, self.groups = {}, {}

    @abstractmethod
    def facts(self) -> dict[str, list[Any]]:
        """The parts of the lines that introduce a run."""

    def prepare(self, folder: Path | None) -> None:  # noqa: B027
        """The slow work that only a run with epochs left needs."""

    @abstractmethod
    def tally(self, out: Tensor, targets: NDArray[Any]) -> NDArray[Any]:
        """Numbers that add up over batches and ranks."""

    @abstractmethod
    def score(self, sums: NDArray[Any]) -> float:
        """The metric, from the sum of some tallies."""

    def shown(self, score: float) -> str:
        return f"{score:.4f}"

    @abstractmethod
    def evaluate(self) -> tuple[Score, NDArray[Any]]:
        """On the held-out part. The array is kept for the best epoch, as `History.guesses`."""

    def result(self, history: History, epoch: int) -> str:
        return self.shown(history.metrics[epoch - 1, 3])

    @abstractmethod
    def per_class(self, history: History) -> list[dict[str, Any]]:
        """How each fared in the best epoch, by column."""

    def tables(self, history: History) -> dict[str, Rows]:
        rows = self.per_class(history)
        return {"per-class.csv": [[*rows[0]], *([*row.values()] for row in rows)]}

    def pictures(self, history: History, folder: RunFolder) -> dict[str, bytes]:
        return {}

    @abstractmethod
    def conclude(self, history: History) -> None:
        """Prints what there is to say of the best epoch."""


class Report(NamedTuple):
    """What `kancil eval` prints."""

    results: dict[str, Any]  # for JSON
    data: str  # what was scored, in words
    lines: Sequence[str]  # the results, for people
    skipped: int = 0


def check_all_done(done: int, images: int) -> None:
    if done < images:
        raise ValueError(f"skipped {images - done:,} of {counted(images, 'image')}")


class Use(ABC):
    """A trained network, for `eval`, `predict` and `export`."""

    net: model.Model
    shape: tuple[int, ...]  # of one input
    output: str  # what the exported network gives

    def __init__(self, run: "Trained") -> None:
        self.run = run

    @abstractmethod
    def evaluate(self, args: argparse.Namespace) -> Report: ...

    @abstractmethod
    def predict(self, args: argparse.Namespace) -> None: ...

    @abstractmethod
    def samples(self, path: Path | None, count: int) -> Iterable[Any]:
        """Batches with about so many inputs in all, from the training part of these data."""
