"""`kancil predict`."""

import argparse

from kancil._cli import options, tasks, trained

SUMMARY = "Print the class of each image, or write its mask. RUN may be an exported .onnx file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file, or a folder of them")
    parser.add_argument(
        "--top", type=options.count, metavar="N", help="give the N best classes, with probabilities"
    )
    parser.add_argument("--output", type=options.path, metavar="DIR", help="the folder for masks")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    if args.run.suffix.lower() == ".onnx" and not args.run.is_dir():
        source: trained.Trained = trained.Exported(args.run, args.threads)
    else:
        source = trained.Trained(args.run, args.checkpoint, args.threads)
    tasks.use(source).predict(args)
