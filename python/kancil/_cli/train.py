"""`kancil train`: its options, the set-up and the report."""

import argparse
import math
import time
from pathlib import Path

import numpy as np

from kancil import data, device, model, opt, tensor
from kancil._cli import loop, options
from kancil._cli.networks import NETWORKS

SUMMARY = "Train an image classifier and report its held-out accuracy."

_SMALL_SET = 10_000
_STATISTICS_SAMPLE = 2_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder of IDX files, plain or gzipped (default: built-in handwritten digits)",
    )
    add(
        "--model",
        choices=NETWORKS,
        default="convnet",
        metavar="NAME",
        help="%(choices)s (default: %(default)s)",
    )
    add(
        "--epochs",
        type=options.count,
        metavar="N",
        help=f"default: 5, or 20 with fewer than {_SMALL_SET:,} training images",
    )
    add("--batch-size", type=options.count, default=64, metavar="N", help="default: %(default)s")
    add(
        "--lr",
        type=options.number(float, "a positive number", lambda x: 0 < x < math.inf),
        default=0.05,
        metavar="X",
        help="the peak learning rate (default: %(default)s)",
    )
    add(
        "--momentum",
        type=options.number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1),
        default=0.9,
        metavar="X",
        help="default: %(default)s",
    )
    add(
        "--weight-decay",
        type=options.number(float, "a number that is 0 or more", lambda x: 0 <= x < math.inf),
        default=5e-4,
        metavar="X",
        help="default: %(default)s",
    )
    add(
        "--seed",
        type=options.number(int, "an integer from 0 to 2**32 - 1", lambda n: 0 <= n < 2**32),
        default=0,
        metavar="N",
        help="fixes the initial weights and the order of the images (default: %(default)s)",
    )
    options.add_device_arguments(parser)
    add("--eager", action="store_true", help="run op by op instead of replaying a recorded step")


def run(args: argparse.Namespace) -> None:
    dev = options.create_device(args)
    dev.SetRandSeed(args.seed)
    train_set, held_set = data.load_digits() if args.data is None else data.load_idx(args.data)
    if train_set.labels.min() == train_set.labels.max():
        raise ValueError(
            f"training needs at least two classes, but every label is {train_set.labels[0]}"
        )
    mean, std = _pixel_statistics(train_set)
    training = data.Batches(
        train_set, args.batch_size, train=True, seed=args.seed, mean=mean, std=std
    )
    held_out = data.Batches(held_set, args.batch_size, mean=mean, std=std)
    epochs = args.epochs or (20 if len(train_set) < _SMALL_SET else 5)
    net = _compile(args, train_set, dev)

    parameters = sum(p.size() for p in net.get_params().values())
    mode = "eager" if args.eager else "recorded"
    print(
        f"Data:   {args.data or 'handwritten digits (UCI)'}, {len(train_set):,} training and "
        f"{len(held_set):,} held-out images, {_size(train_set)}, {train_set.num_classes} classes\n"
        f"Model:  {args.model}, {parameters:,} parameters, {mode}\n"
        f"Device: {dev.isa}, {dev.precision}, {dev.threads} thread{'s' * (dev.threads > 1)}",
        flush=True,
    )
    rates = loop.learning_rates(args.lr, epochs * len(training))
    began = time.perf_counter()
    for epoch in range(1, epochs + 1):
        title = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}"
        loss, speed = loop.train_epoch(net, training, rates, dev, title)
        correct = loop.count_correct(net, held_out, dev)
        accuracy = correct / len(held_set)
        print(
            f"{title}  loss {loss:.4f}  held-out {accuracy:7.2%}  {speed:,.0f} images/s", flush=True
        )
    print(
        f"Held-out accuracy: {accuracy:.2%} ({correct:,} of {len(held_set):,}) "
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
