"""Seeded random convolutions, which test the choice between our kernels and oneDNN's."""

import random

from benchmarks.layers import Layer, conv

_CHANNELS = (3, 8, 16, 20, 24, 32, 48, 50, 64, 96, 100, 128, 160, 192, 256, 384, 512, 1024)
_SIDES = (2, 4, 5, 7, 8, 10, 13, 14, 16, 19, 28, 32, 35, 56, 64, 75, 112)
# Bounds on the forward pass's multiply-adds, and on an activation's elements.
_LEAST_WORK, _MOST_WORK, _MOST_ELEMENTS = 2e6, 1.5e9, 6e6


def _draw(rng: random.Random) -> Layer:
    """Half are dense 3x3 with stride 1 and a quarter depthwise, since there we have a choice."""
    kind = rng.choice(("3x3", "3x3", "depthwise", "any"))
    while True:
        batch = rng.choice((1, 2, 4, 8, 16, 32, 64))
        channels, out = rng.choice(_CHANNELS), rng.choice(_CHANNELS)
        height = rng.choice(_SIDES)
        width = rng.choice((height, height, rng.choice(_SIDES)))
        kernel, stride, dilation, group = 3, 1, 1, 1
        if kind != "3x3":
            kernel = rng.choice((3, 5, 7) if kind == "depthwise" else (1, 1, 3, 5, 7))
            stride = rng.choice((1, 1, 2))
            dilation = rng.choice((1, 1, 1, 2)) if kernel > 1 else 1
            group = rng.choice((1, 1, 1, 2, 4))
        if kind == "depthwise":
            group = out = channels
        reach = dilation * (kernel // 2)
        padding = rng.choice((0, reach, reach))
        rows, columns = ((n + 2 * (padding - reach) - 1) // stride + 1 for n in (height, width))
        work = batch * rows * columns * out * (channels // group) * kernel**2
        if (
            min(rows, columns) > 0
            and channels % group == out % group == 0
            and _LEAST_WORK <= work <= _MOST_WORK
            and batch * max(channels, out) * height * width <= _MOST_ELEMENTS
        ):
            options = {"stride": stride, "padding": padding, "dilation": dilation, "group": group}
            x = (batch, channels, height, width)
            return conv(x, out, kernel, bias=rng.random() < 0.3, first=False, **options)


def describe(layer: Layer) -> str:
    x, W = ("x".join(map(str, shape)) for shape in (layer.inputs[0], layer.parameters[0]))
    options = " ".join(f"{name[0]}{value}" for name, value in layer.options.items())
    return f"x {x} W {W} {options}{' bias' * (len(layer.parameters) - 1)}"


CONVOLUTIONS = {f"conv{seed:02}": _draw(random.Random(seed)) for seed in range(100)}
