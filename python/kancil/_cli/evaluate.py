"""`kancil eval`."""

import argparse

from kancil._cli import options, settings, tasks, trained

SUMMARY = "Score a run on labelled images."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument(
        "--data",
        type=options.path,
        metavar="PATH",
        help="as for train; only its held-out part counts, if it has one (default: the run's)",
    )
    settings.add_arguments(parser, "channels", "class_level")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    tasks.use(trained.Trained(args.run, args.checkpoint, args.threads)).evaluate(args)
