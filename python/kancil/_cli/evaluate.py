"""`kancil eval`."""

import argparse
import json

from kancil._cli import options, settings, tasks, trained
from kancil._cli.text import show
from kancil.data._load import warn_of_skipped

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
    source = trained.Trained(args.run, args.checkpoint, args.threads)
    args.data = args.data or source.settings["data"]
    report = tasks.use(source).evaluate(args)
    if args.json:
        print(json.dumps({"epoch": source.epoch} | report.results, indent=2))
    else:
        model = f"Model: {source.checkpoint}, epoch {source.epoch}"
        show([model, f"Data:  {report.data}", *report.lines])
    warn_of_skipped(report.skipped)
