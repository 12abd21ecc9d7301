"""`kancil export`."""

import argparse
import math
from pathlib import Path

from kancil import inference, sonnx, tensor
from kancil._cli import tasks, trained
from kancil._cli.text import dimensions, printable

SUMMARY = "Write a run's model as ONNX, with its class names and preprocessing."
_SAMPLED_VALUES = 1 << 23


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument("file", type=onnx_path, metavar="FILE.onnx")
    parser.add_argument("--int8", action="store_true", help="quantize it, by some training images")
    parser.add_argument("--data", type=Path, help="where those are (default: the run's data)")


def onnx_path(text: str) -> Path:
    # It replaces the file, which must not be a checkpoint or a photo named by mistake.
    if not text.lower().endswith(".onnx"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .onnx, got {text!r}")
    return Path(text)


def run(args: argparse.Namespace) -> None:
    export, source = sonnx.export, trained.Trained(args.run, args.checkpoint, args.threads)
    if args.data and not args.int8:
        raise argparse.ArgumentError(None, "--data serves only --int8")
    use = tasks.use(source)
    net = use.net
    if args.int8:
        count = min(max(_SAMPLED_VALUES // math.prod(use.shape), 4), 256)
        net = inference.quantize(net, use.samples(args.data or source.settings["data"], count))
        print(net.report())
    export(net, [tensor.Tensor((1, *use.shape), source.dev)], args.file, metadata=source.metadata())
    print(
        f"Wrote {printable(args.file)} from epoch {source.epoch}: "
        f"Nx{dimensions(use.shape)} images in, Nx{use.output} out"
    )
