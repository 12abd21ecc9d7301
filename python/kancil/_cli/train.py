"""`kancil train`: its options, and all that comes before the first epoch."""

import argparse
import math
import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np

from kancil import data, device, model, opt
from kancil._cli import networks, options, recipe, settings, sources
from kancil._cli.epochs import Training
from kancil._cli.history import History
from kancil._cli.preprocessing import Preprocessing
from kancil._cli.run_folder import VERSION, VERSION_KEY, RunFolder
from kancil._cli.seen import Seen
from kancil._cli.text import counted, dimensions, printable
from kancil._ranks import world
from kancil.data._dataset import View
from kancil.data._load import warn_of_skipped
from kancil.data._source import listed

SUMMARY = "Train an image classifier and report its held-out accuracy."

_HEAD_LR_SCALE = 3
_CLASSES_SHOWN = 10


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
    version = resumed[VERSION_KEY] if resumed else VERSION
    dev = device.create_cpu_device(threads=args.threads, precision=args.precision)
    dev.SetRandSeed(args.seed)
    preprocessing = folder.read_preprocessing() if folder and folder.last.exists() else None
    inputs = None
    if args.pretrained and not preprocessing:
        network, inputs = networks.described(args.pretrained, job)
        args.model = args.model or network
    source = sources.read(args.data, sources.reading(args, version))
    if folder and source.side and args.data.resolve() in folder.path.resolve().parents:
        raise ValueError(f"--output is inside {args.data}, where it would be taken for a class")
    checksum = sources.checksum(source, version)
    if job.from_first(np.array(checksum), "the data's checksum") != checksum:
        raise ValueError(f"{args.data} does not hold the same data as on rank 0")
    if resumed and resumed.get("data_checksum") != checksum:
        raise ValueError(f"{args.output} began with other training data than these")
    _check_classes(source.train.images)
    shape = preprocessing.shape if preprocessing else recipe.image_shape(args, source, inputs)
    train, held = source.resized(shape).split(args.held_out)
    if version > 1:  # a run's score stays of the same images
        train, held = sources.apart(source, train, held)
    train_set, held_set, seen = train.images, held.images, Seen.of(train, held)
    recipe.complete(args, source, train_set, job.size)
    if len(train_set) < 2 * job.size:
        raise ValueError(f"{len(train_set)} training images are too few for {job.size} ranks")
    classes = folder.read_classes() if folder and preprocessing else train_set.classes
    if len(classes) != train_set.num_classes:
        raise ValueError(
            f"{args.output} names {len(classes):,} classes, "
            f"but its data have {train_set.num_classes:,}"
        )
    held_set = View(held_set, classes=classes)  # they may have been renamed
    preprocessing = preprocessing or Preprocessing.fit(train, inputs)
    net = _network(args, train_set, dev)
    # The other ranks get rank 0's weights before the first step.
    if inputs and job.rank == 0:
        networks.start_from(net, args.model, args.pretrained)
    if args.data and not folder and job.rank == 0:
        folder = RunFolder.new_for(args.data)
        args.output = folder.path

    with folder.locked() if folder and job.rank == 0 else nullcontext():
        job.sum(np.zeros(1), "the wait for the lock")
        history = _begin(args, folder, resumed, net) if folder else History()
        if len(history) != job.from_first(np.array(len(history)), "the finished epochs"):
            raise ValueError(f"{args.output} is not on a file system that all ranks share")
        if job.rank == 0:
            if folder:
                values = (resumed or {}) | settings.as_json(vars(args))
                folder.describe(values | {"data_checksum": checksum}, classes, preprocessing)
            _introduce(args, net, dev, train_set, held_set, history)
        share = {"rank": job.rank, "ranks": job.size}
        size = math.ceil(args.batch_size / job.size)
        batches = preprocessing.batches(
            train_set, size, train=True, seed=args.seed, crop=args.crop, flip=args.flip, **share
        )
        held_batches = preprocessing.batches(held_set, size, **share)
        Training(net, dev, job, batches, held_batches, held_set, folder, history, seen).run(
            args.epochs, args.lr
        )
    warn_of_skipped(source.skipped)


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


def _check_classes(images: data.Dataset) -> None:
    if images.labels.min() == images.labels.max():
        raise ValueError(
            "training needs at least two classes, "
            f"but every image is of {images.classes[images.labels[0]]!r}"
            + "; give the folder that has a subfolder for each class"
            * isinstance(images, data.ImageDataset)
        )


def _network(args: argparse.Namespace, images: data.Dataset, dev: device.Device) -> model.Model:
    pretrained = bool(args.pretrained)
    net = networks.build(
        args.model, images.num_classes, images.image_shape, pretrained, dev, args.memory_limit
    )
    shared = {"lr": args.lr, "weight_decay": args.weight_decay}
    if pretrained:
        head = networks.head(net).get_params().values()
        shared["groups"] = {parameter.name: {"lr_scale": _HEAD_LR_SCALE} for parameter in head}
    optimizer: opt.Optimizer
    if args.optimizer == "sgd":
        optimizer = opt.SGD(momentum=args.momentum, nesterov=args.momentum > 0, **shared)
    else:
        optimizer = opt.AdamW(beta_1=args.momentum, **shared)
    net.set_optimizer(opt.DistOpt(optimizer))
    net.graph(not args.eager)
    return net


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
    if done and args.epochs != resumed["epochs"]:
        warnings.warn(
            f"the run was planned for {resumed['epochs']} epochs; from here on, its learning "
            f"rate is that of a run of {args.epochs}",
            stacklevel=1,
        )
    return history


def _introduce(
    args: argparse.Namespace,
    net: model.Model,
    dev: device.Device,
    train_set: data.Dataset,
    held_set: data.Dataset,
    history: History,
) -> None:
    parameters, ranks = sum(p.size() for p in net.get_params().values()), world().size
    facts = {
        "Data": [
            args.data or "handwritten digits (UCI)",
            f"{len(train_set):,} training and {len(held_set):,} held-out images",
            dimensions(train_set.image_shape),
            f"{train_set.num_classes:,} classes",
        ],
        "Labels": [args.data and listed(held_set.classes, _CLASSES_SHOWN)],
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
