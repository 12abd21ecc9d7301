"""Option types, and the options that commands share."""

import argparse
import math
from collections.abc import Callable

from kancil import device


def number(kind: type[float], rule: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    """An argparse type for numbers of `kind` that pass `holds`, which `rule` puts in words."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not holds(value):
            raise argparse.ArgumentTypeError(f"expected {rule}, got {text!r}")
        return value

    return parse


count = number(int, "a positive integer", lambda n: 1 <= n < 2**31)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 is mixed precision (default: %(default)s)",
    )
    parser.add_argument(
        "--threads", type=count, metavar="N", help="default: as `kancil info` reports"
    )


def create_device(args: argparse.Namespace) -> device.Device:
    return device.create_cpu_device(threads=args.threads, precision=args.precision)
