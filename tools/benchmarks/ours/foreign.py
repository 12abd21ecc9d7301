"""Darknet and Caffe models, from an array to arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import Step
from kancil import caffe, darknet, device, tensor


def input_shape(source: str) -> list[int]:
    if source.endswith(".cfg"):
        return [1, *darknet.load(source).shape]
    (shape,) = caffe.load(source).inputs.values()
    return [1, *shape[1:]]


def inference(source: str, threads: int) -> Step:
    dev, is_cfg = device.create_cpu_device(threads=threads), source.endswith(".cfg")
    load: Any = darknet.load if is_cfg else caffe.load
    net = load(
        source, Path(source).with_suffix(".weights" if is_cfg else ".caffemodel"), device=dev
    )
    x = np.random.default_rng(0).random(input_shape(source), np.float32)

    def step() -> object:
        ys = net(tensor.from_numpy(x, dev))
        ys = ys.values() if isinstance(ys, dict) else ys if isinstance(ys, list) else [ys]
        return [y.numpy() for y in ys]

    return step
