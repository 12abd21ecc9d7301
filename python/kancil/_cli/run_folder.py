"""The folder that `--output` names."""

import fcntl
import itertools
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kancil import model
from kancil._checkpoint.atomic import LEFTOVERS, replacing
from kancil._cli import pictures, settings, text
from kancil._cli.history import History
from kancil.data._text import naming

if TYPE_CHECKING:
    from kancil._cli.task import Task

VERSION_KEY, VERSION = "kancil_run", 2

_T = TypeVar("_T")


class RunFolder:
    """A run's files. Each is replaced whole or not at all.

    The last checkpoint is the record of what is done. What follows it is derived from it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.last, self.best = path / "last.zip", path / "best.zip"
        self._classes, self._preprocessing = path / "classes.json", path / "preprocessing.json"
        self._lock = path / ".lock"
        self._locked: os.stat_result | None = None

    @classmethod
    def new_for(cls, data_path: Path) -> "RunFolder":
        """Makes one under `runs`, named after the data. Inside them, it would become a class."""
        data_path, runs = Path(os.path.abspath(data_path)), Path("runs")
        if data_path.resolve() in (runs.resolve(), *runs.resolve().parents):
            runs = data_path.resolve().parent / runs
        runs.mkdir(exist_ok=True)
        name = data_path.name if data_path.is_dir() else data_path.stem
        numbers, path = itertools.count(2), runs / name
        while True:
            try:
                path.mkdir()
            except FileExistsError:
                path = runs / f"{name}-{next(numbers)}"
            else:
                return cls(path)

    def check_unused(self) -> None:
        """Raises if a new run here could lose anything. One that saved nothing may be redone."""
        if not self.path.exists():
            return
        others = set(self.path.iterdir()) - {self._lock, *self.path.glob(LEFTOVERS)}
        with suppress(ValueError, OSError):
            self.read_settings()
            others -= {self.settings, self._classes, self._preprocessing}
        if self.last in others:
            raise ValueError(
                f"{self.path} already holds a run: add --resume to continue it, "
                "or choose another --output"
            )
        if others:
            raise ValueError(f"{self.path} is not empty: choose a new folder for --output")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out until the block or the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self._lock, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for leftover in self.path.glob(LEFTOVERS):
                    leftover.unlink()
            except BlockingIOError:
                raise ValueError(f"{self.path} is in use by a run that is going on") from None
            except OSError:
                pass  # some cluster file systems have no locks
            self._locked = os.fstat(lock.fileno())
            yield

    def read_settings(self) -> dict[str, Any]:
        if not self.settings.is_file():
            raise ValueError(f"{self.path} holds no run: it has no {self.settings.name}")
        return text.read_json(self.settings, _parse_settings)

    def read_classes(self) -> tuple[str, ...]:
        return text.read_json(self._classes, parse_classes)

    def read_preprocessing(self, parse: Callable[[Any], _T]) -> _T:
        return text.read_json(self._preprocessing, parse)

    def describe(self, values: dict[str, Any], task: "Task") -> None:
        self._write(self.settings, text.as_json({VERSION_KEY: VERSION} | values))
        self._write(self._classes, text.as_json(task.classes))
        self._write(self._preprocessing, text.as_json(task.described))

    def save(self, task: "Task", history: History) -> None:
        # The history is inside the checkpoint, so that a kill cannot part the two.
        self._check_ours()
        task.net.save_states(self.last, history.as_aux() | task.aux, optimizer=task.net.optimizer)

    def restore(self, net: model.Model) -> History:
        """Loads the last checkpoint, if there is one."""
        if not self.last.exists():
            if self.best.exists():
                raise ValueError(
                    f"{self.path} has no {self.last.name} to go on from, and starting again "
                    f"would replace its {self.best.name}: choose another --output"
                )
            return History()
        aux = net.load_states(self.last, optimizer=net.optimizer)
        with naming(self.last):
            return History.from_aux(aux)

    def derive(self, task: "Task", history: History) -> None:
        """Writes the best checkpoint and the tables. The network is as in the last checkpoint."""
        if history.best == len(history):
            self._check_ours()
            task.net.save_states(self.best, {"epoch": len(history)} | task.aux)
        epochs = [[i, *row] for i, row in enumerate(np.round(history.metrics, 6), 1)]
        tables = {"metrics.csv": [("epoch", *task.columns), *epochs]} | task.tables(history)
        for name, rows in tables.items():
            self._write(self.path / name, text.as_csv(rows))

    def draw(self, task: "Task", history: History) -> None:
        self._write(self.path / "curves.png", pictures.curves(history, task.columns, task.metric))
        for name, picture in task.pictures(history, self).items():
            self._write(self.path / name, picture)

    def _write(self, path: Path, content: bytes) -> None:
        self._check_ours()
        with replacing(path) as file:
            file.write(content)

    def _check_ours(self) -> None:
        """A folder that has been made anew has another lock, and may be another run's."""
        with suppress(FileNotFoundError):
            if self._locked and os.path.samestat(self._locked, self._lock.stat()):
                return
        raise ValueError(f"{self.path} has been deleted, moved or replaced since this run began")


def _parse_settings(saved: Any) -> dict[str, Any]:
    if not isinstance(saved, dict) or not isinstance(saved.get(VERSION_KEY), int | float):
        raise ValueError("was not written by kancil train")
    if (version := saved[VERSION_KEY]) not in range(1, VERSION + 1):
        raise ValueError(
            f"has version {version!r}, but this Kancil reads 1 to {VERSION}: upgrade Kancil"
        )
    return settings.from_json(saved)


def parse_classes(saved: Any) -> tuple[str, ...]:
    if not (isinstance(saved, list) and saved and all(isinstance(name, str) for name in saved)):
        raise ValueError("must be a list of class names")
    names = tuple(unicodedata.normalize("NFC", name) for name in saved)
    if len(set(names)) < len(names):
        raise ValueError("has a class name twice")
    return names
