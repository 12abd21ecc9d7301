"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import io
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from typing import NoReturn

import kancil
from kancil._cli import convert, evaluate, export, info, predict, train
from kancil._cli.text import printable
from kancil._ranks import World, world

_COMMANDS = {
    "info": info,
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "convert": convert,
}
# Long enough for rank 0, if it has failed too, to say so for all and to end the job.
_SECONDS_FOR_RANK_0 = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kancil: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args, job = _parser().parse_args(argv), World()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Their remarks name no file. One that they cannot read is named in a warning of ours.
    for library in ("tifffile", "imagecodecs", "PIL"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        job = world() if args.command == "train" else job
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", module=r"PIL\." if job.rank == 0 else "")
            _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:
        # The reader has gone. Python flushes again at exit, and would report it then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status, message = 128 + signal.SIGPIPE, ""
    except KeyboardInterrupt:
        status, message = 128 + signal.SIGINT, "interrupted"
    except argparse.ArgumentError as error:
        status, message = 2, f"error: {error} (see kancil {args.command} --help)"
    except (ValueError, OSError, MemoryError, ImportError, RuntimeError) as error:
        status, message = 1, f"error: {_describe(error)}"
    if job.rank:
        time.sleep(_SECONDS_FOR_RANK_0)
    if message:
        _report(message + (f" (on rank {job.rank})" if job.rank else ""))
    job.abort()
    return status


def _parser() -> argparse.ArgumentParser:
    # No abbreviations, so that a new option never changes what an existing script means.
    parser = _Parser(
        prog="kancil", description="Classify, segment and detect on CPUs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kancil {kancil.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
            )
        )
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _report(f"warning: {message}")


def _report(message: str) -> None:
    print("kancil:", *map(printable, message.splitlines()), file=sys.stderr)
