"""`kancil train`: its options, the set-up and the report."""

import argparse
import math
import time
import warnings
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from kancil import data, device, model, opt, tensor
from kancil._cli import loop, settings
from kancil._cli.networks import NETWORKS
from kancil._cli.run_folder import RunFolder

SUMMARY = "Train an image classifier and report its held-out accuracy."

_STATISTICS_SAMPLE = 2_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser)
    parser.add_argument(
        "--output", type=Path, metavar="RUN", help="a new folder, in which every epoch is saved"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --output, with its settings"
    )


def run(args: argparse.Namespace) -> None:
    folder = RunFolder(args.output) if args.output else None
    resumed = _complete_settings(args, folder)
    dev = device.create_cpu_device(threads=args.threads, precision=args.precision)
    dev.SetRandSeed(args.seed)
    train_set, held_set = data.load_digits() if args.data is None else data.load_idx(args.data)
    if train_set.labels.min() == train_set.labels.max():
        raise ValueError(
            f"training needs at least two classes, but every label is {train_set.labels[0]}"
        )
    args.epochs = args.epochs or (20 if len(train_set) < settings.SMALL_SET else 5)
    net = _compile(args, train_set, dev)

    with folder.locked() if folder else nullcontext():
        done = _begin(args, folder, resumed, net, train_set) if folder else 0
        parameters = sum(p.size() for p in net.get_params().values())
        mode = "eager" if args.eager else "recorded"
        print(
            f"Data:   {args.data or 'handwritten digits (UCI)'}, {len(train_set):,} training and "
            f"{len(held_set):,} held-out images, {_size(train_set)}, "
            f"{train_set.num_classes} classes\n"
            f"Model:  {args.model}, {parameters:,} parameters, {mode}\n"
            f"Device: {dev.isa}, {dev.precision}, {dev.threads} thread{'s' * (dev.threads > 1)}",
            flush=True,
        )
        if folder:
            progress = f", resumed with {done} of {args.epochs} epochs done" if resumed else ""
            print(f"Output: {folder.path}{progress}", flush=True)
        _train(args, net, dev, (train_set, held_set), folder, done)


def _complete_settings(args: argparse.Namespace, folder: RunFolder | None) -> dict[str, Any] | None:
    """Returns the settings that the run had so far, if it is resumed."""
    if not args.resume:
        if folder:
            folder.check_unused()
        settings.complete(args)
        return None
    if not folder:
        raise argparse.ArgumentError(None, "--resume needs --output RUN")
    resumed = folder.read_settings()
    try:
        settings.complete(args, resumed)
    except ValueError as error:
        raise ValueError(f"{folder.settings}: {error}") from None
    return resumed


def _begin(
    args: argparse.Namespace,
    folder: RunFolder,
    resumed: dict[str, Any] | None,
    net: model.Model,
    train_set: data.ArrayDataset,
) -> int:
    """Starts or resumes the run in a locked folder. Returns the number of finished epochs."""
    checksum = zlib.crc32(np.ascontiguousarray(train_set.images).data)
    checksum = zlib.crc32(train_set.labels.data, checksum)
    done = 0
    if resumed is None:
        folder.check_unused()  # again, since another run may have come and gone meanwhile
    else:
        if resumed.get("data_checksum") != checksum:
            raise ValueError(f"{folder.path} began with other training data than these")
        done = folder.restore(net)
        if done > args.epochs:
            raise ValueError(f"{folder.path} has done {done} epochs, past --epochs {args.epochs}")
        if done and args.epochs != resumed["epochs"]:
            warnings.warn(
                f"the run was planned for {resumed['epochs']} epochs; from here on, its learning "
                f"rate is that of a run of {args.epochs}",
                stacklevel=1,
            )
    folder.write_settings((resumed or {}) | settings.as_json(args) | {"data_checksum": checksum})
    return done


def _train(
    args: argparse.Namespace,
    net: model.Model,
    dev: device.Device,
    sets: tuple[data.ArrayDataset, data.ArrayDataset],
    folder: RunFolder | None,
    done: int,
) -> None:
    """Runs the epochs after the first `done`."""
    (train_set, held_set), epochs = sets, args.epochs
    mean, std = _pixel_statistics(train_set)
    training = data.Batches(
        train_set, args.batch_size, train=True, seed=args.seed, mean=mean, std=std
    )
    training.epoch = done
    held_out = data.Batches(held_set, args.batch_size, mean=mean, std=std)
    rates = loop.learning_rates(args.lr, epochs * len(training), done * len(training))
    began = time.perf_counter()
    correct = loop.count_correct(net, held_out, dev) if done == epochs else 0
    for epoch in range(done + 1, epochs + 1):
        title = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}"
        loss, speed = loop.train_epoch(net, training, rates, dev, title)
        correct = loop.count_correct(net, held_out, dev)
        if folder:
            folder.save(net, epoch)
        print(
            f"{title}  loss {loss:.4f}  held-out {correct / len(held_set):7.2%}  "
            f"{speed:,.0f} images/s",
            flush=True,
        )
    print(
        f"Held-out accuracy: {correct / len(held_set):.2%} ({correct:,} of {len(held_set):,}) "
        f"after {time.perf_counter() - began:.1f} s"
    )


def _compile(
    args: argparse.Namespace, dataset: data.ArrayDataset, dev: device.Device
) -> model.Model:
    net = NETWORKS[args.model](dataset.num_classes, max(dataset.image_shape[1:]))
    net.set_optimizer(
        opt.SGD(
            lr=args.lr,
            momentum=args.momentum,
            weight_decay=args.weight_decay,
            nesterov=args.momentum > 0,
        )
    )
    batch = min(args.batch_size, len(dataset))
    try:
        net.compile(
            [tensor.Tensor((batch, *dataset.image_shape), dev)],
            is_train=True,
            use_graph=not args.eager,
        )
    except ValueError as error:
        raise ValueError(
            f"{args.model} cannot train on {_size(dataset)} images in batches of {batch}: {error}"
        ) from error
    return net


def _pixel_statistics(dataset: data.ArrayDataset) -> tuple[float, float]:
    """The mean and standard deviation of an evenly spaced sample of the images."""
    sample = dataset.images[:: math.ceil(len(dataset) / _STATISTICS_SAMPLE)]
    return float(np.mean(sample)), float(np.std(sample)) or 1.0


def _size(dataset: data.ArrayDataset) -> str:
    return "x".join(map(str, dataset.image_shape))
