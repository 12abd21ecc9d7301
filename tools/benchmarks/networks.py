"""The networks that are trained, and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# Low, so that hundreds of steps on one batch neither diverge nor shrink gradients to denormals.
LEARNING_RATE = 1e-4
MOMENTUM = 0.9
NORM_MOMENTUM = 0.1  # of every batch norm, as in PyTorch

LAYOUTS = ("channels_last", "contiguous")

# VGG-16's stages, each followed by a max pool.
VGG_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))

# Of EfficientNet-B0: expansion, channels, blocks, the first one's stride, and kernel.
EFFICIENTNET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)
# Of ConvNeXt-Atto: channels and blocks.
CONVNEXT_STAGES = ((40, 2), (80, 2), (160, 6), (320, 2))
VIT_WIDTH, VIT_HEADS, VIT_DEPTH = 192, 3, 12
UNET3D_WIDTHS = (32, 64, 128, 256)
RESNET3D_WIDTHS, RESNET3D_GROUPS = (24, 48, 96, 192), 8
RESNET1D_WIDTHS = (64, 128, 256, 512)


@dataclass(frozen=True)
class Network:
    """A workload. The function of the same name in `ours.networks` and `peers.twins` builds it."""

    shape: tuple[int, ...]
    outputs: int
    target: Literal["class", "class per pixel", "image"] = "class"
    # The memory formats worth trying in PyTorch.
    layouts: tuple[str, ...] = LAYOUTS

    def resized(self, size: Sequence[int]) -> Self:
        """With other spatial sides, if `size` has any."""
        return replace(self, shape=(*self.shape[:2], *size)) if size else self

    def batch(self) -> tuple[NDArray[np.float32], NDArray[Any]]:
        rng = np.random.default_rng(0)
        count, _, *size = self.shape
        x = rng.standard_normal(self.shape, dtype=np.float32)
        if self.target == "image":
            return x, rng.uniform(-1, 1, (count, self.outputs, *size)).astype(np.float32)
        shape = (count,) if self.target == "class" else (count, *size)
        return x, rng.integers(self.outputs, size=shape)


NETWORKS = {
    "lenet": Network((64, 1, 28, 28), 10),
    "resnet18": Network((64, 3, 32, 32), 10, layouts=("channels_last",)),
    "resnet50": Network((16, 3, 224, 224), 1000, layouts=("channels_last",)),
    "mobilenet_v2": Network((16, 3, 224, 224), 1000, layouts=("channels_last",)),
    "vgg": Network((64, 3, 32, 32), 10),
    "unet": Network((8, 3, 128, 128), 8, "class per pixel"),
    "image_to_image": Network((8, 3, 128, 128), 3, "image"),
    "densenet": Network((64, 3, 32, 32), 10),
    "efficientnet": Network((16, 3, 224, 224), 10, layouts=("channels_last",)),
    "convnext": Network((16, 3, 224, 224), 10),
    "vit": Network((16, 3, 224, 224), 10),
    "unet3d": Network((1, 1, 64, 64, 64), 10, "class per pixel"),
    "resnet3d": Network((2, 1, 37, 45, 41), 10),
    "resnet1d": Network((32, 12, 1000), 10),
}
