"""`kancil predict`."""

import argparse

from kancil._cli import convert, foreign, options, tasks, trained

SUMMARY = "Give each image's class, mask or boxes. RUN may be an .onnx file, or a Darknet .cfg."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file, or a folder of them")
    parser.add_argument(
        "--top", type=options.count, metavar="N", help="give the N best classes, with probabilities"
    )
    parser.add_argument(
        "--output",
        type=options.path,
        metavar="DIR",
        help="the folder for masks, or for drawn boxes",
    )
    parser.add_argument(
        "--threshold",
        type=options.number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1),
        metavar="X",
        help="the score that a box must pass (default: 0.25)",
    )
    convert.add_weights(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    suffix = "" if args.run.is_dir() else args.run.suffix.lower()
    if args.checkpoint and suffix in (".cfg", ".onnx"):
        raise argparse.ArgumentError(None, f"--checkpoint is for a run folder, not a {suffix} file")
    source: trained.Trained
    if suffix == ".cfg":
        source = foreign.Foreign(args.run, args.weights, args.names, args.threads)
        if not source.task:
            raise ValueError(f"{args.run} gives neither boxes nor classes: use darknet.load")
    elif suffix == ".prototxt":
        raise ValueError(f"{args.run} does not say how images are prepared: use caffe.load")
    elif args.weights or args.names:
        raise argparse.ArgumentError(None, "--weights and --names are for a .cfg")
    elif suffix == ".onnx":
        source = trained.Exported(args.run, args.threads)
    else:
        source = trained.Trained(args.run, args.checkpoint, args.threads)
    tasks.use(source).predict(args)
