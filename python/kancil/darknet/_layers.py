"""Darknet's layers. Making one takes no memory: it works out its shape and its count of weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kancil import autograd, layer
from kancil._engine.ir import Shape
from kancil.autograd._pool import resize
from kancil.darknet._cfg import Section
from kancil.layer._base import parameter
from kancil.tensor import Tensor

_EPSILON, _MOMENTUM = 1e-6, 0.03

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "logistic": autograd.sigmoid,
    "relu": autograd.relu,
    "relu6": lambda x: autograd.clip(x, 0, 6),
    "leaky": lambda x: autograd.leakyrelu(x, 0.1),
    "relie": autograd.leakyrelu,
    "ramp": lambda x: autograd.relu(x) + 0.1 * x,
    "elu": autograd.elu,
    "selu": lambda x: autograd.selu(x, 1.6732, 1.0507),
    "tanh": autograd.tanh,
    "loggy": lambda x: autograd.tanh(x / 2),
    "hardtan": lambda x: autograd.clip(x, -1, 1),
    "swish": autograd.swish,
    "mish": autograd.mish,
    "gelu": lambda x: x * autograd.sigmoid(1.59577 * x + 0.071354 * x * x * x),
}


class Stage(layer.Layer):
    """It is made from the (C, H, W) of the input and of every earlier layer."""

    count = 0

    def __init__(self, section: Section, shapes: Sequence[Shape]) -> None:
        self.sources, self.shape = [len(shapes) - 1], shapes[-1]
        self.read(section, shapes)

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        pass

    def stored(self) -> list[Tensor]:
        """In the order of the file."""
        return []

    def forward(self, *xs: Tensor) -> Tensor:
        return xs[0]


def _activation(s: Section, default: str) -> str:
    if (name := s.text("activation", default)) not in ACTIVATIONS:
        raise s.refuse(f"is not one of {', '.join(ACTIVATIONS)}", "activation")
    return name


def _earlier(s: Section, key: str, shapes: Sequence[Shape]) -> list[int]:
    places = [len(shapes) + i if i < 0 else i + 1 for i in s.numbers(key)]
    if not (places and all(0 < i < len(shapes) for i in places)):
        raise s.refuse(f"must name some of the {len(shapes) - 1} layers before it", key)
    return places


def _strides(s: Section) -> tuple[int, int]:
    return s.count("stride_y", s.count("stride")), s.count("stride_x", s.count("stride"))


def _positions(shape: Shape, spare: int, strides: Sequence[int]) -> Shape:
    return tuple((n + spare) // step + 1 for n, step in zip(shape[1:], strides, strict=True))


def _norm() -> layer.BatchNorm2d:
    return layer.BatchNorm2d(momentum=_MOMENTUM, eps=_EPSILON)


def _of_norm(norm: layer.BatchNorm2d) -> list[Tensor]:
    return [norm.bias, norm.scale, norm.running_mean, norm.running_var]


class _Weighted(Stage):
    def weigh(self, s: Section, filters: Shape, biases: Shape, normalized: bool) -> None:
        self._filters, self._biases, self.activation = filters, biases, _activation(s, "logistic")
        self.norm = _norm() if normalized else None
        self.count = math.prod(filters) + math.prod(biases) * (4 if normalized else 1)

    def initialize(self, x: Tensor) -> None:
        self.W = parameter(x, self._filters)
        self.b: Any = None if self.norm else parameter(x, self._biases)
        self.randomize()

    def randomize(self) -> None:
        self.W.gaussian(0, math.sqrt(2 * math.prod(self._biases) / self.W.size()))

    def ended(self, y: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.norm(y) if self.norm else y)

    def stored(self) -> list[Tensor]:
        return [*(_of_norm(self.norm) if self.norm else [self.b]), self.W]


class Convolutional(_Weighted):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        filters, size, self.group = s.count("filters"), s.count("size"), s.count("groups")
        if self.shape[0] % self.group or filters % self.group:
            raise s.refuse(f"must divide {self.shape[0]} channels and {filters} filters", "groups")
        padding, self.dilation = s.count("padding", 0, 0), min(s.count("dilation"), size**24)
        self.padding = (size // 2 if s.flag("pad") else padding) * self.dilation
        self.stride, normalized = _strides(s), s.flag("batch_normalize") | s.flag("cbn")
        self.weigh(s, (filters, self.shape[0] // self.group, size, size), (filters,), normalized)
        spare = 2 * self.padding - (size - 1) * self.dilation - 1
        self.shape = (filters, *_positions(self.shape, spare, self.stride))

    def forward(self, *xs: Tensor) -> Tensor:
        how = {k: vars(self)[k] for k in ("stride", "padding", "dilation", "group")}
        return self.ended(autograd.conv(xs[0], self.W, self.b, **how))


class Connected(_Weighted):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        outputs = s.count("output")
        self.weigh(s, (outputs, math.prod(self.shape)), (outputs,), s.flag("batch_normalize"))
        self.shape = (outputs, 1, 1)

    def forward(self, *xs: Tensor) -> Tensor:
        y = autograd.gemm(xs[0].flatten(1), self.W, self.b, transB=1)
        return self.ended(y).reshape(-1, *self.shape)

    def stored(self) -> list[Tensor]:
        bias, *others, weights = super().stored()
        return [bias, weights, *others]


class Local(_Weighted):
    """A convolution with other weights at each position."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.size, self.stride, self.padding = s.count("size"), s.count("stride"), s.flag("pad")
        if self.padding and self.size != 3:
            raise s.refuse("needs size=3", "pad")
        sides = _positions(self.shape, 2 * self.padding - self.size, [self.stride] * 2)
        inputs, self.shape = self.shape[0] * self.size**2, (s.count("filters"), *sides)
        self.weigh(s, (math.prod(sides), self.shape[0], inputs), self.shape, False)

    def forward(self, *xs: Tensor) -> Tensor:
        columns = autograd.im2col(xs[0], self.size, stride=self.stride, padding=int(self.padding))
        y = autograd.matmul(self.W, columns.permute(2, 1, 0)).permute(2, 1, 0)
        return self.ended(y.reshape(-1, *self.shape) + self.b)


class BatchNorm(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.norm, self.count = _norm(), 4 * self.shape[0]

    def forward(self, *xs: Tensor) -> Tensor:
        return self.norm.forward(xs[0])

    def stored(self) -> list[Tensor]:
        return _of_norm(self.norm)


class Pool(Stage):
    """`padding` is that of both sides together, and the end gets the odd cell."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.size, self.stride = s.count("size", s.count("stride")), _strides(s)
        padding, self.is_max = s.count("padding", self.size - 1, 0), s.kind == "maxpool"
        self.padding = [(padding // 2, padding - padding // 2)] * 2
        self.shape = (self.shape[0], *_positions(self.shape, padding - self.size, self.stride))

    def forward(self, *xs: Tensor) -> Tensor:
        pool = autograd.max_pool if self.is_max else autograd.avg_pool
        return pool(xs[0], self.size, stride=self.stride, padding=self.padding)


class GlobalPool(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.shape = (self.shape[0], 1, 1)

    def forward(self, *xs: Tensor) -> Tensor:
        return autograd.globalaveragepool(xs[0])


class Upsample(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.stride, self.scale = s.count("stride", 2), s.number("scale", 1)
        self.shape = (self.shape[0], *(n * self.stride for n in self.shape[1:]))

    def forward(self, *xs: Tensor) -> Tensor:
        y = resize(xs[0], self.stride, None, "nearest", False)
        return y if self.scale == 1 else y * self.scale


class Route(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.sources = _earlier(s, "layers", shapes)
        self.groups, self.part = s.count("groups"), s.count("group_id", 0, 0)
        given = [shapes[i] for i in self.sources]
        if len({shape[1:] for shape in given}) > 1:
            raise s.refuse(f"joins maps of different sizes: {given}", "layers")
        if self.part >= self.groups or any(shape[0] % self.groups for shape in given):
            raise s.refuse(f"must be above group_id, and divide the channels of {given}", "groups")
        self.shape = (sum(shape[0] for shape in given) // self.groups, *given[0][1:])

    def forward(self, *xs: Tensor) -> Tensor:
        parts = [x.chunk(self.groups, 1)[self.part] if self.groups > 1 else x for x in xs]
        return autograd.cat(parts, 1) if parts[1:] else parts[0]


class Shortcut(Stage):
    """A larger map is sampled, and is added to the channels that both have."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.sources += _earlier(s, "from", shapes)
        self.activation = _activation(s, "linear")

    def forward(self, *xs: Tensor) -> Tensor:
        y, (_, channels, height, width) = xs[0], xs[0].shape
        for x in xs[1:]:
            if x.shape != y.shape:
                if not (step := x.shape[3] // width) or step != x.shape[2] // height:
                    raise ValueError(f"cannot add a map of {x.shape[1:]} to one of {y.shape[1:]}")
                x = x[:, :channels, : height * step : step, : width * step : step]
            if lacking := channels - x.shape[1]:
                x = autograd.pad(x, "constant", [0, 0, 0, 0, 0, lacking, 0, 0])
            y = y + x
        return ACTIVATIONS[self.activation](y)


class Product(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.sources += _earlier(s, "from", shapes)
        other, self.activation = shapes[self.sources[1]], _activation(s, "linear")
        gate = (1, *other[1:]) if s.flag("scale_wh") else (other[0], 1, 1)
        if self.sources[2:] or self.shape != (other if s.kind == "sam" else gate):
            raise s.refuse(f"cannot scale a map of {other} by one of {self.shape}")
        self.shape = other

    def forward(self, *xs: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](xs[1] * xs[0])


class Reorg(Stage):
    """[reorg] takes its input's memory for a map with fewer channels, which YOLOv2 has learned."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.stride, self.extra, self.old = s.count("stride"), s.count("extra", 0, 0), s.kind
        (channels, height, width), step = self.shape, self.stride
        if height % step or width % step or (s.kind == "reorg" and channels % step**2):
            raise s.refuse(f"does not divide a map of {self.shape}", "stride")
        self.shape = (channels * step**2, height // step, width // step)
        self.shape = (math.prod(self.shape) + self.extra, 1, 1) if self.extra else self.shape

    def forward(self, *xs: Tensor) -> Tensor:
        (batch, _, height, width), step = xs[0].shape, self.stride
        if self.extra:
            padded = autograd.pad(xs[0].flatten(1), "constant", [0, 0, 0, self.extra])
            return padded.reshape(batch, -1, 1, 1)
        x = xs[0].reshape(batch, -1, height * step, width * step) if self.old == "reorg" else xs[0]
        return autograd.space_to_depth(x, step).reshape(batch, -1, height // step, width // step)


class Crop(Stage):
    """Of the centre, in training too."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        for key in "flip", "angle", "saturation", "exposure", "shift":
            s.text(key)
        self.shape = (self.shape[0], s.count("crop_height"), s.count("crop_width"))
        self.adjusts = not s.flag("noadjust")

    def forward(self, *xs: Tensor) -> Tensor:
        _, height, width = self.shape
        top, left = (xs[0].shape[2] - height) // 2, (xs[0].shape[3] - width) // 2
        if min(top, left) < 0:
            raise ValueError(f"cannot take {height}x{width} from a map of {xs[0].shape[1:]}")
        y = xs[0][..., top : top + height, left : left + width]
        return y * 2 - 1 if self.adjusts else y


class Dropout(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.ratio = s.number("probability", 0.2)

    def forward(self, *xs: Tensor) -> Tensor:
        return autograd.dropout(xs[0], self.ratio)


class Cost(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        for key in s.options:
            s.text(key)
