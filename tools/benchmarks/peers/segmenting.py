"""MONAI's sliding window, on its own form of nnU-Net's network."""

from collections.abc import Sequence

import torch

from benchmarks.peers.steps import memory_format
from benchmarks.public import library
from benchmarks.worker import Step


def windows(
    shape: Sequence[int], patch: Sequence[int], classes: int, widths: Sequence[int], layout: str
) -> Step:
    strides = [1] + [2] * (len(widths) - 1)
    net = library("monai.networks.nets").DynUNet(
        len(patch), 1, classes, [3] * len(widths), strides, strides[1:], widths
    )
    net = net.eval().to(memory_format=memory_format(len(patch) + 2, layout))
    image, slide = torch.rand(1, 1, *shape), library("monai.inferers").sliding_window_inference
    return torch.inference_mode()(lambda: slide(image, patch, 1, net, 0.5, "gaussian").argmax(1))
