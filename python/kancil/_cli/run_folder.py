"""The folder that `--output` names."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kancil import model
from kancil._checkpoint.atomic import LEFTOVERS, replacing

_VERSION_KEY, _VERSION = "kancil_run", 1
_SETTINGS_MIB = 1


class RunFolder:
    """A run's settings and its last checkpoint. Each file is replaced whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.last = path / "last.zip"
        self._lock = path / ".lock"

    def check_unused(self) -> None:
        """Raises if a new run here could lose anything. One that saved nothing may be redone."""
        if not self.path.exists():
            return
        others = set(self.path.iterdir()) - {self._lock, *self.path.glob(LEFTOVERS)}
        with suppress(ValueError, OSError):
            self.read_settings()
            others.remove(self.settings)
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
            yield

    def read_settings(self) -> dict[str, Any]:
        if not self.settings.is_file():
            raise ValueError(f"{self.path} holds no run: it has no {self.settings.name}")
        if self.settings.stat().st_size > _SETTINGS_MIB << 20:
            raise ValueError(f"{self.settings}: is past the limit of {_SETTINGS_MIB} MiB")
        try:
            settings = json.loads(self.settings.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.settings}: is not JSON: {error}") from None
        if not isinstance(settings, dict) or _VERSION_KEY not in settings:
            raise ValueError(f"{self.settings}: was not written by kancil train")
        if (version := settings.pop(_VERSION_KEY)) != _VERSION:
            raise ValueError(
                f"{self.settings}: has version {version!r}, but this Kancil reads {_VERSION}: "
                "upgrade Kancil"
            )
        return settings

    def write_settings(self, settings: dict[str, Any]) -> None:
        with replacing(self.settings) as file:
            file.write(f"{json.dumps({_VERSION_KEY: _VERSION} | settings, indent=2)}\n".encode())

    def save(self, net: model.Model, epoch: int) -> None:
        # The count is inside the checkpoint, so that a kill cannot part the two.
        net.save_states(self.last, {"epoch": epoch}, optimizer=net.optimizer)

    def restore(self, net: model.Model) -> int:
        """Loads the last checkpoint, if there is one. Returns the number of finished epochs."""
        if not self.last.exists():
            return 0
        aux = net.load_states(self.last, optimizer=net.optimizer)
        if "epoch" not in aux:
            raise ValueError(f"{self.last}: was not written by kancil train: it has no epoch")
        return int(aux["epoch"].item())
