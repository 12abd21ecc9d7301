"""Seeded random convolutions, which test the choice between our kernels and oneDNN's."""

import math
import random

from benchmarks.layers import Layer, Shape

_CHANNELS = (3, 8, 16, 20, 24, 32, 48, 50, 64, 96, 100, 128, 160, 192, 256, 384, 512, 1024)
# By the number of axes.
_SIDES = {
    1: (7, 16, 25, 50, 63, 128, 187, 400, 625, 1024, 3000, 8192),
    2: (2, 4, 5, 7, 8, 10, 13, 14, 16, 19, 28, 32, 35, 56, 64, 75, 112, 224),
    3: (2, 4, 5, 7, 8, 11, 12, 16, 19, 24, 32, 37, 48),
}
_TAPS = {
    1: (1, 2, 3, 4, 5, 7, 9, 11, 15, 16, 31),
    2: (1, 1, 2, 3, 3, 4, 5, 7, 7, 9, 11),
    3: (1, 1, 2, 3, 3, 3, 4, 5, 7),
}
_COMMON_TAPS = {1: (3, 5, 7), 2: (3,), 3: (3,)}
# Bounds on the forward pass's multiply-adds, and on a tensor's elements.
_LEAST_WORK, _MOST_WORK, _MOST_ELEMENTS = 2e6, 1.5e9, 6e6


def _per_axis(rng: random.Random, axes: int, choices: tuple[int, ...]) -> Shape:
    """More often than not the same for all axes."""
    if rng.random() < 0.6:
        return (rng.choice(choices),) * axes
    return tuple(rng.choice(choices) for _ in range(axes))


def _draw(rng: random.Random) -> Layer:
    """The window is drawn once, so that the bounds on the tensors favor no kind of window."""
    axes = rng.choice((1, 2, 2, 3, 3))
    kind = rng.choice(("common", "common", "strided", "transposed", "depthwise", "any", "any"))
    kernel = _per_axis(rng, axes, (_COMMON_TAPS if kind == "common" else _TAPS)[axes])
    strides = {"common": (1,), "strided": (2, 2, 2, 3, 4), "transposed": (1, 2, 2, 2, 3, 4)}
    stride = _per_axis(rng, axes, strides.get(kind, (1, 1, 1, 2)))
    dilated = rng.random() < (0.3 if max(stride) == 1 else 0.1)
    dilation = _per_axis(rng, axes, (1, 2, 2, 3, 4) if dilated else (1,))
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    padded = rng.random() < 0.75
    padding = tuple((span - 1) // 2 * padded for span in spans)
    transposed = kind == "transposed"
    while True:
        batch = rng.choice((1, 2, 4, 8, 16, 32, 64))
        channels, out = rng.choice(_CHANNELS), rng.choice(_CHANNELS)
        group = rng.choice((1, 1, 1, 2, 4)) if kind == "any" else 1
        if kind == "depthwise":
            group = out = channels
        size = _per_axis(rng, axes, _SIDES[axes])
        result = [
            (n - 1) * s + span - 2 * p if transposed else (n + 2 * p - span) // s + 1
            for n, s, span, p in zip(size, stride, spans, padding, strict=True)
        ]
        x, y = (batch, channels, *size), (batch, out, *result)
        W = (channels, out, *kernel) if transposed else (out, channels // group, *kernel)
        work = batch * math.prod(size if transposed else result) * math.prod(W)
        if (
            min(result) > 0
            and channels % group == out % group == 0
            and _LEAST_WORK <= work <= _MOST_WORK
            and max(map(math.prod, (x, y, W))) <= _MOST_ELEMENTS
        ):
            return Layer(
                "conv_transpose" if transposed else "conv",
                (x,),
                (W, (out,)) if rng.random() < 0.3 else (W,),
                {"stride": stride, "padding": padding, "dilation": dilation, "group": group},
                first=channels == 3 and not transposed,
            )


def describe(layer: Layer) -> str:
    def joined(value: Shape | int) -> str:
        return str(value) if isinstance(value, int) else "x".join(map(str, value))

    words = ["x", joined(layer.inputs[0]), "W", joined(layer.parameters[0])]
    words += [name[0] + joined(value) for name, value in layer.options.items()]
    words += ["bias"] * (len(layer.parameters) - 1) + ["transposed"] * (layer.op != "conv")
    return " ".join(words)


CONVOLUTIONS = {f"conv{seed:02}": _draw(random.Random(seed)) for seed in range(100)}
