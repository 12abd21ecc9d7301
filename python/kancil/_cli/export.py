"""`kancil export`."""

import argparse
from pathlib import Path

from kancil import sonnx, tensor
from kancil._cli import tasks, trained
from kancil._cli.text import dimensions, printable

SUMMARY = "Write a run's model as ONNX, with its class names and preprocessing."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument("file", type=_onnx_path, metavar="FILE.onnx")


def _onnx_path(text: str) -> Path:
    # It replaces the file, which must not be a checkpoint or a photo named by mistake.
    if not text.lower().endswith(".onnx"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .onnx, got {text!r}")
    return Path(text)


def run(args: argparse.Namespace) -> None:
    export, source = sonnx.export, trained.Trained(args.run, args.checkpoint, args.threads)
    use = tasks.use(source)
    export(
        use.net, [tensor.Tensor((1, *use.shape), source.dev)], args.file, metadata=source.metadata()
    )
    print(
        f"Wrote {printable(args.file)} from epoch {source.epoch}: "
        f"Nx{dimensions(use.shape)} images in, Nx{use.output} out"
    )
