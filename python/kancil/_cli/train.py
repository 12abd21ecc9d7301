"""`kancil train`: its options, and all that comes before the first epoch."""

import argparse
import math
import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np

from kancil import device, model, opt
from kancil._cli import options, settings, tasks
from kancil._cli.epochs import run_epochs
from kancil._cli.history import History
from kancil._cli.run_folder import RunFolder
from kancil._cli.task import Setup, Task
from kancil._cli.text import counted, printable
from kancil._ranks import world

SUMMARY = "Train a network to classify, segment or detect, and score it on held-out images."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser)
    parser.add_argument(
        "--memory-limit",
        type=options.number(float, "a number of bytes, such as 2e9", lambda x: 1 <= x < math.inf),
        metavar="BYTES",
        help="the most that a step's activations may take; it recomputes some to fit",
    )
    parser.add_argument(
        "--output",
        type=options.path,
        metavar="RUN",
        help="a new folder, in which every epoch is saved (default with --data: one in runs/)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --output, with its settings"
    )


def run(args: argparse.Namespace) -> None:
    job, folder = world(), RunFolder(args.output) if args.output else None
    resumed = _complete_settings(args, folder)
    dev = device.create_cpu_device(threads=args.threads, precision=args.precision)
    dev.SetRandSeed(args.seed)
    args.task = args.task or tasks.task_of(args.data, args.model)
    _check_options(args, kind := tasks.TRAINING[args.task])
    task = kind(Setup(args, dev, job, folder if folder and folder.last.exists() else None, resumed))
    if job.from_first(np.array(task.checksum), "the data's checksum") != task.checksum:
        raise ValueError(f"{args.data} does not hold the same data as on rank 0")
    args.epochs = math.ceil(args.steps / len(task.batches)) if args.steps else args.epochs
    _set_optimizer(args, task)
    if args.data and not folder and job.rank == 0:
        folder = RunFolder.new_for(args.data)
        args.output = folder.path
    with folder.locked() if folder and job.rank == 0 else nullcontext():
        job.sum(np.zeros(1), "the wait for the lock")
        history = _begin(args, folder, resumed, task.net) if folder else History()
        if len(history) != job.from_first(np.array(len(history)), "the finished epochs"):
            raise ValueError(f"{args.output} is not on a file system that all ranks share")
        if job.rank == 0:
            if folder:
                values = (resumed or {}) | settings.as_json(vars(args))
                folder.describe(values | {"data_checksum": task.checksum}, task)
            _introduce(args, task, history)
        run_epochs(task, folder, history)


def _check_options(args: argparse.Namespace, kind: type[Task]) -> None:
    for name in {x for other in tasks.TRAINING.values() for x in other.options} - set(kind.options):
        if getattr(args, name):
            raise argparse.ArgumentError(
                None, f"{settings.option(name)} is not for --task {args.task}"
            )


def _complete_settings(args: argparse.Namespace, folder: RunFolder | None) -> dict[str, Any] | None:
    """Returns the settings that the run had so far, if it is resumed."""
    if args.resume and not folder:
        raise argparse.ArgumentError(None, "--resume needs --output RUN")
    resumed = folder.read_settings() if folder and args.resume else None
    if folder and not resumed:
        folder.check_unused()
    settings.complete(args, resumed)
    if args.memory_limit and args.eager:
        raise argparse.ArgumentError(None, "--memory-limit needs recorded steps: give --no-eager")
    return resumed


def _set_optimizer(args: argparse.Namespace, task: Task) -> None:
    shared = {"lr": args.lr, "weight_decay": args.weight_decay, "groups": task.groups or None}
    optimizer: opt.Optimizer
    if args.optimizer == "sgd":
        optimizer = opt.SGD(momentum=args.momentum, nesterov=args.momentum > 0, **shared)
    else:
        optimizer = opt.AdamW(beta_1=args.momentum, **shared)
    task.net.set_optimizer(opt.DistOpt(optimizer))
    task.net.graph(not args.eager)


def _begin(
    args: argparse.Namespace, folder: RunFolder, resumed: dict[str, Any] | None, net: model.Model
) -> History:
    """Starts or resumes the run in a locked folder."""
    if resumed is None:
        folder.check_unused()  # again, since another run may have come and gone meanwhile
        return History()
    history = folder.restore(net)
    if (done := len(history)) > args.epochs:
        raise ValueError(f"{folder.path} has done {done} epochs, past --epochs {args.epochs}")
    if done and (args.epochs, args.steps) != (resumed["epochs"], resumed["steps"]):
        warnings.warn(
            f"the run was planned for {resumed['epochs']} epochs; from here on, its learning "
            f"rate is that of a run of {args.epochs}",
            stacklevel=1,
        )
    return history


def _introduce(args: argparse.Namespace, task: Task, history: History) -> None:
    parameters = sum(p.size() for p in task.net.get_params().values())
    dev, ranks = task.dev, task.job.size
    facts = task.facts() | {
        "Model": [
            args.model,
            args.pretrained and f"pretrained ({args.pretrained})",
            f"{parameters:,} parameters",
            "eager" if args.eager else "recorded",
        ],
        "Recipe": [
            args.optimizer,
            f"lr {args.lr:g}",
            f"batches of {math.ceil(args.batch_size / ranks) * ranks}",
            args.steps and counted(args.steps, "step"),
            args.crop and f"crops of up to {args.crop:.0%}",
            args.flip and "flips",
        ],
        "Device": [
            dev.isa,
            dev.precision,
            f"{ranks} ranks of " * (ranks > 1) + counted(dev.threads, "thread"),
        ],
        "Output": [
            args.output,
            args.resume and f"resumed with {len(history)} of {args.epochs} epochs done",
        ],
    }
    for name, parts in facts.items():
        if parts[0]:
            print(f"{name + ':':<7}", ", ".join(map(printable, filter(None, parts))), flush=True)
