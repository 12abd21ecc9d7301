"""The settings that `kancil train` chooses from the data, where no option gave them."""

import argparse
from functools import partial

from kancil._cli import options
from kancil._cli.classify.networks import SMALL_IMAGE
from kancil.data._dataset import Dataset
from kancil.data._source import Source
from kancil.models._config import Inputs

SMALL_SET = 10_000

_OPTIMIZERS = {"sgd": (0.05, 5e-4), "adamw": (2e-3, 0.01)}  # the rate and the weight decay
_PHOTO_CROP = 0.3
_LEAST_PRETRAINED_SIDE = 160
_LEAST_BATCH, _WANTED_STEPS = 8, 20


def image_shape(
    args: argparse.Namespace, source: Source, pretrained: Inputs | None
) -> tuple[int, ...]:
    channels, *sides = source.train.images.image_shape
    if pretrained:
        # These networks shrink an image 32 times, so small ones gain by being enlarged.
        side = min(max(4 * min(sides), _LEAST_PRETRAINED_SIDE), pretrained.side)
        channels, sides = 3, [side, side]
    if "patch" in (args.model or ""):  # a whole number of patches of any usual size
        sides = [-(-side // 32) * 32 for side in sides]
    return (channels, *([args.image_size] * 2 if args.image_size else sides))


def complete(args: argparse.Namespace, source: Source, images: Dataset, ranks: int) -> None:
    """`source` is as it was read, and `images` are those for training."""
    count = len(images)
    choose = partial(options.choose, args)
    if args.pretrained:
        choose(model="resnet50" if "resnet50" in args.pretrained.lower() else "resnet18")
    choose(model="resnet18" if max(images.image_shape[1:]) > SMALL_IMAGE else "convnet")
    choose(epochs=20 if count < SMALL_SET else 5)
    normless = args.model.startswith(("vit", "deit", "convnext"))  # without batch norm
    if normless:
        choose(optimizer="adamw")
    # Folders and fine-tuning tend to mean few steps, of which AdamW makes more.
    if source.side or args.pretrained:
        batch_size = 32
        while batch_size > _LEAST_BATCH and count < batch_size * _WANTED_STEPS:
            batch_size //= 2
        choose(optimizer="adamw", batch_size=max(batch_size, _LEAST_BATCH * ranks))
    choose(optimizer="sgd", batch_size=max(64, _LEAST_BATCH * ranks))
    lr, weight_decay = _OPTIMIZERS[args.optimizer]
    lr /= (10 if args.pretrained else 4) if normless else 1
    # Small images are often glyphs, which a crop would turn into others.
    photos = (source.side or 0) > SMALL_IMAGE
    choose(lr=lr, weight_decay=weight_decay, crop=_PHOTO_CROP * photos)
