"""The classifier in a run folder, for `eval`, `predict` and `export`."""

import argparse
from pathlib import Path

from kancil import device
from kancil._cli import networks, settings
from kancil._cli.run_folder import VERSION_KEY, RunFolder
from kancil._cli.seen import Seen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the --output of kancil train")
    parser.add_argument(
        "--checkpoint", choices=["best", "last"], default="best", help="(default: best)"
    )
    settings.add_arguments(parser, "threads")


class Trained:
    def __init__(self, args: argparse.Namespace) -> None:
        self.folder = folder = RunFolder(args.run)
        self.settings = saved = folder.read_settings()
        self.version: int = saved[VERSION_KEY]
        self.checkpoint = folder.best if args.checkpoint == "best" else folder.last
        if not self.checkpoint.exists():
            for other in filter(Path.exists, (folder.best, folder.last)):
                raise ValueError(
                    f"{folder.path} has no {self.checkpoint.name}: use --checkpoint {other.stem}"
                )
            raise ValueError(
                f"{folder.path} has no {self.checkpoint.name} yet: "
                f"let its first epoch end, or run kancil train --output {folder.path} --resume"
            )
        self.classes, self.preprocessing = folder.read_classes(), folder.read_preprocessing()
        self.dev = device.create_cpu_device(threads=args.threads)
        shape, pretrained = self.preprocessing.shape, bool(saved["pretrained"])
        self.net = networks.build(saved["model"], len(self.classes), shape, pretrained, self.dev)
        aux = self.net.load_states(self.checkpoint)
        if "epoch" not in aux:
            raise ValueError(f"{self.checkpoint}: was not written by kancil train: it has no epoch")
        self.epoch, self.seen = int(aux["epoch"].item()), Seen.from_aux(aux)
        self.net.graph(True)
        self.batch_size = min(saved["batch_size"], 64)
