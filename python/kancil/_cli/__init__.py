"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import kancil
from kancil._cli import info, train

_COMMANDS = {"info": info, "train": train}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kancil: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone. Python flushes again at exit, and would report it then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        _report("interrupted")
        return 128 + signal.SIGINT
    except argparse.ArgumentError as error:
        _report(f"error: {error} (see kancil {args.command} --help)")
        return 2
    except (ValueError, OSError, MemoryError) as error:
        _report(f"error: {_describe(error)}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    # No abbreviations, so that a new option never changes what an existing script means.
    parser = _Parser(
        prog="kancil", description="Train convolutional networks on CPUs.", allow_abbrev=False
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
    print("kancil:", *message.splitlines(), file=sys.stderr)
