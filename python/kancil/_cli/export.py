"""`kancil export`."""

import argparse
import json
from pathlib import Path

from kancil import sonnx, tensor
from kancil._cli import trained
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
    export, classifier = sonnx.export, trained.Trained(args)
    preprocessing = classifier.preprocessing
    metadata = {"classes": classifier.classes, "preprocessing": preprocessing.as_json()}
    export(
        classifier.net,
        [tensor.Tensor((1, *preprocessing.shape), classifier.dev)],
        args.file,
        metadata={key: json.dumps(value) for key, value in metadata.items()},
    )
    print(
        f"Wrote {printable(args.file)} from epoch {classifier.epoch}: "
        f"Nx{dimensions(preprocessing.shape)} images in, Nx{len(classifier.classes)} logits out"
    )
