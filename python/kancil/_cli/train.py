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
from kancil._cli.run_folder import RunFolder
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
        "--output",
        type=options.path,
        metavar="RUN",
        help="a new folder, in which every epoch is saved",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --output, with its settings"
    )


def run(args: argparse.Namespace) -> None:
    job, folder = world(), RunFolder(args.output) if args.output else None
    resumed = _complete_settings(args, folder)
    dev = device.create_cpu_device(threads=args.threads, precision=args.precision)
    dev.SetRandSeed(args.seed)
    source, scale = sources.read(args.data)
    if folder and source.side and args.data.resolve() in folder.path.resolve().parents:
        raise ValueError(f"--output is inside {args.data}, where it would be taken for a class")
    _check_classes(source.train)
    train_set, held_set = source.resized(recipe.image_shape(args, source)).split(args.held_out)
    recipe.complete(args, source, len(train_set), job.size)
    if len(train_set) < 2 * job.size:
        raise ValueError(f"{len(train_set)} training images are too few for {job.size} ranks")
    checksum = sources.checksum(source) if folder or job.size > 1 else 0
    if job.from_first(np.array(checksum), "the data's checksum") != checksum:
        raise ValueError(f"{args.data} does not hold the same data as on rank 0")
    classes, preprocessing = train_set.classes, None
    if folder and resumed:
        if resumed.get("data_checksum") != checksum:
            raise ValueError(f"{folder.path} began with other training data than these")
        if folder.last.exists():
            classes, preprocessing = folder.read_classes(), folder.read_preprocessing()
            if len(classes) != train_set.num_classes:
                raise ValueError(
                    f"{folder.path} names {len(classes):,} classes, "
                    f"but its data have {train_set.num_classes:,}"
                )
            held_set = View(held_set, classes=classes)  # they may have been renamed
    if preprocessing is None:
        preprocessing = Preprocessing.fit(train_set, scale, bool(args.pretrained))
    net = _network(args, train_set, dev)
    # The other ranks get rank 0's weights before the first step.
    if args.pretrained and job.rank == 0 and not (folder and folder.last.exists()):
        networks.start_from(net, args.model, args.pretrained)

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
        Training(net, dev, job, batches, held_batches, held_set, folder, history).run(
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
    net = networks.build(args.model, images.num_classes, images.image_shape, pretrained, dev)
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
            args.output or (args.data and "none; add --output RUN to keep the model"),
            args.resume and f"resumed with {len(history)} of {args.epochs} epochs done",
        ],
    }
    for name, parts in facts.items():
        if parts[0]:
            print(f"{name + ':':<7}", ", ".join(map(printable, filter(None, parts))), flush=True)
