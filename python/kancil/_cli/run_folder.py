"""The folder that `--output` names."""

import fcntl
import itertools
import json
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kancil import data, model
from kancil._checkpoint.atomic import LEFTOVERS, replacing
from kancil._cli import pictures, settings, text
from kancil._cli.history import COLUMNS, History
from kancil._cli.per_class import per_class
from kancil._cli.preprocessing import Preprocessing
from kancil._cli.seen import Seen

VERSION_KEY, VERSION = "kancil_run", 2
_JSON_MIB = 16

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
            # Some cluster file systems have no locks.
            with suppress(OSError):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ValueError(f"{self.path} is in use by a run that is going on") from None
                for leftover in self.path.glob(LEFTOVERS):
                    leftover.unlink()
            self._locked = os.fstat(lock.fileno())
            yield

    def read_settings(self) -> dict[str, Any]:
        if not self.settings.is_file():
            raise ValueError(f"{self.path} holds no run: it has no {self.settings.name}")
        return _read(self.settings, _parse_settings)

    def read_classes(self) -> tuple[str, ...]:
        return _read(self._classes, _parse_classes)

    def read_preprocessing(self) -> Preprocessing:
        return _read(self._preprocessing, Preprocessing.from_json)

    def describe(
        self, values: dict[str, Any], classes: Sequence[str], preprocessing: Preprocessing
    ) -> None:
        self._write(self.settings, text.as_json({VERSION_KEY: VERSION} | values))
        self._write(self._classes, text.as_json(classes))
        self._write(self._preprocessing, text.as_json(preprocessing.as_json()))

    def save(self, net: model.Model, history: History, seen: Seen) -> None:
        # The history is inside the checkpoint, so that a kill cannot part the two.
        self._check_ours()
        net.save_states(self.last, history.as_aux() | seen.as_aux(), optimizer=net.optimizer)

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
        try:
            return History.from_aux(aux)
        except ValueError as error:
            raise ValueError(f"{self.last}: {error}") from None

    def derive(self, net: model.Model, history: History, held: data.Dataset, seen: Seen) -> None:
        """Writes the best checkpoint and the tables. `net` is as in the last checkpoint."""
        if history.best == len(history):
            self._check_ours()
            net.save_states(self.best, {"epoch": len(history)} | seen.as_aux())
        epochs = [[i, *row] for i, row in enumerate(np.round(history.metrics, 6), 1)]
        self._write(self.path / "metrics.csv", text.as_csv([("epoch", *COLUMNS), *epochs]))
        rows = [
            (row["class"], row["images"], row["correct"], next(iter(row["mistaken_for"]), ""))
            for row in per_class(held.classes, held.labels, history.guesses)
        ]
        header = ("class", "images", "correct", "most_mistaken_for")
        self._write(self.path / "per-class.csv", text.as_csv([header, *rows]))

    def draw(self, history: History, held: data.Dataset) -> None:
        rows = per_class(held.classes, held.labels, history.guesses)
        self._write(self.path / "curves.png", pictures.curves(history))
        self._write(self.path / "confusion.png", pictures.confusion(rows, history.best))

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


def _read(path: Path, parse: Callable[[Any], _T]) -> _T:
    if path.stat().st_size > _JSON_MIB << 20:
        raise ValueError(f"{path}: is past the limit of {_JSON_MIB} MiB")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: is not JSON: {error}") from None
    try:
        return parse(saved)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_settings(saved: Any) -> dict[str, Any]:
    if not isinstance(saved, dict) or not isinstance(saved.get(VERSION_KEY), int | float):
        raise ValueError("was not written by kancil train")
    if (version := saved[VERSION_KEY]) not in range(1, VERSION + 1):
        raise ValueError(
            f"has version {version!r}, but this Kancil reads 1 to {VERSION}: upgrade Kancil"
        )
    return settings.from_json(saved)


def _parse_classes(saved: Any) -> tuple[str, ...]:
    if not (isinstance(saved, list) and saved and all(isinstance(name, str) for name in saved)):
        raise ValueError("must be a list of class names")
    names = tuple(unicodedata.normalize("NFC", name) for name in saved)
    if len(set(names)) < len(names):
        raise ValueError("has a class name twice")
    return names
