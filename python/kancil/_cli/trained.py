"""A run folder, or the ONNX file that was exported from one, for the commands that use it."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kancil import device, model
from kancil._cli import settings
from kancil._cli.run_folder import VERSION, VERSION_KEY, RunFolder, parse_classes

_T = TypeVar("_T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the --output of kancil train")
    parser.add_argument("--checkpoint", choices=["best", "last"], help="(default: best)")
    settings.add_arguments(parser, "threads")


class Trained:
    def __init__(
        self, path: Path, checkpoint: str | None = None, threads: int | None = None
    ) -> None:
        self.folder = folder = RunFolder(path)
        self.settings = saved = folder.read_settings()
        self.version: int = saved[VERSION_KEY]
        self.checkpoint = folder.last if checkpoint == "last" else folder.best
        if not self.checkpoint.exists():
            for other in filter(Path.exists, (folder.best, folder.last)):
                raise ValueError(
                    f"{folder.path} has no {self.checkpoint.name}: use --checkpoint {other.stem}"
                )
            raise ValueError(
                f"{folder.path} has no {self.checkpoint.name} yet: "
                f"let its first epoch end, or run kancil train --output {folder.path} --resume"
            )
        self.classes, self.dev = folder.read_classes(), device.create_cpu_device(threads=threads)

    def preprocessing(self, parse: Callable[[Any], _T]) -> _T:
        return self.folder.read_preprocessing(parse)

    def network(self, build: Callable[[], model.Model]) -> model.Model:
        """With its weights, recorded, in eval mode."""
        self.aux = (net := build()).load_states(self.checkpoint)
        if "epoch" not in self.aux:
            raise ValueError(f"{self.checkpoint}: was not written by kancil train: it has no epoch")
        self.epoch = int(self.aux["epoch"].item())
        net.graph(True)
        return net

    def metadata(self) -> dict[str, str]:
        """What an exported file needs to stand in for the folder."""
        run = {VERSION_KEY: self.version} | {k: self.settings[k] for k in ("task", "label_kind")}
        parts = {"classes": self.classes, "preprocessing": self.preprocessing(dict), "run": run}
        return {key: json.dumps(value) for key, value in parts.items()}


class Exported(Trained):
    """It serves `predict` alone."""

    def __init__(self, path: Path, threads: int | None) -> None:
        from kancil.sonnx import SONNXModel

        self.dev, self._path = device.create_cpu_device(threads=threads), path
        self._net = SONNXModel(path, self.dev)
        metadata = {"run": "{}"} | self._net.sg_ir.metadata
        if not metadata.keys() >= {"classes", "preprocessing"}:
            raise ValueError(
                f"{path}: was not written by kancil export, so its classes and preprocessing are "
                "unknown: run it from Python, by kancil.inference.load"
            )
        self._metadata = metadata
        self.classes = self._parsed("classes", parse_classes)
        self.settings = {"task": "classify", "label_kind": None, "batch_size": 16}
        self.settings |= self._parsed("run", dict)
        self.version = self.settings.get(VERSION_KEY, 1)
        if self.version not in range(1, VERSION + 1):
            raise ValueError(f"{path}: is from a later Kancil: upgrade Kancil")

    def _parsed(self, key: str, parse: Callable[[Any], _T]) -> _T:
        try:
            return parse(json.loads(self._metadata[key]))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{self._path}: its metadata {key}: {error}") from None

    def preprocessing(self, parse: Callable[[Any], _T]) -> _T:
        return self._parsed("preprocessing", parse)

    def network(self, build: Callable[[], model.Model]) -> model.Model:
        self._net.graph(True)
        return self._net.eval()
