"""A network from its sections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kancil import autograd
from kancil._engine.ir import Shape
from kancil.darknet import _heads, _layers
from kancil.darknet._cfg import Section, as_text
from kancil.darknet._heads import Anchored, Head
from kancil.darknet._layers import Stage
from kancil.darknet._loss import check_boxes, yolo_loss
from kancil.model import Model
from kancil.model._stepping import check_optimizer
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

_MOST_WEIGHTS, _MOST_VALUES = 1 << 29, 1 << 29  # in all, and of one image in one layer
_RECURRENT = ("rnn", "gru", "lstm", "crnn", "conv_lstm", "history")
_KINDS: dict[str, type[Stage]] = {
    "convolutional": _layers.Convolutional,
    "connected": _layers.Connected,
    "local": _layers.Local,
    "batchnorm": _layers.BatchNorm,
    "maxpool": _layers.Pool,
    "local_avgpool": _layers.Pool,
    "avgpool": _layers.GlobalPool,
    "upsample": _layers.Upsample,
    "route": _layers.Route,
    "shortcut": _layers.Shortcut,
    "scale_channels": _layers.Product,
    "sam": _layers.Product,
    "reorg": _layers.Reorg,
    "reorg3d": _layers.Reorg,
    "crop": _layers.Crop,
    "dropout": _layers.Dropout,
    "cost": _layers.Cost,
    "softmax": _heads.Softmax,
    "yolo": Anchored,
    "region": Anchored,
    "detection": _heads.Detection,
}


def _stages(sections: Sequence[Section]) -> tuple[Shape, list[Stage]]:
    for s in sections[1:]:
        if s.kind not in _KINDS:
            raise s.refuse(f"is {'recurrent, and ' * (s.kind in _RECURRENT)}not supported")
    shapes: list[Shape] = [
        tuple(sections[0].count(k, None) for k in ("channels", "height", "width"))
    ]
    stages, count = [], 0
    for s in sections:
        if s is not sections[0]:
            stages.append(stage := _KINDS[s.kind](s, shapes))
            s.check_all_read()
            shapes.append(stage.shape)
            count += stage.count
        if min(shapes[-1]) < 1 or math.prod(shapes[-1]) > _MOST_VALUES:
            raise s.refuse(f"gives a map of {shapes[-1]}, which must have 1 to 2^29 values")
        if count > _MOST_WEIGHTS:
            raise s.refuse(f"brings the weights to {count:,}, past the limit of 2^29")
    return shapes[0], stages


class Darknet(Model):
    """What `load` returns. It takes RGB from 0 to 1, of any size that its layers can.

    A detector gives a list with (N, boxes, 5 + classes) for each detection layer: the centre's x
    and y, width and height as fractions of the input, objectness, and each class's probability if
    there is an object. Any other network gives its last layer's result, without axes of 1x1.
    `shape` is the input's (C, H, W) in the file, `cfg` the file's text without comments, and
    `letterbox` whether it wants images padded rather than stretched.
    """

    _training = False

    def __init__(self, sections: Sequence[Section]) -> None:
        self.shape, self.layers = _stages(sections)
        self.cfg, self.letterbox = as_text(sections), sections[0].flag("letter_box")
        self._places = tuple((s.kind, s.line) for s in sections[1:])
        self._last_readers = {k: i for i, x in enumerate(self.layers) for k in x.sources}
        self._header = b""

    def _heads(self) -> list[Head]:
        return [x for x in self.layers if isinstance(x, Head)]

    def _results(self, x: Tensor) -> list[Tensor]:
        """Those of the detection layers, or else of the last."""
        check_tensors("Darknet", x)
        if x.ndim() != 4 or x.shape[1] != self.shape[0]:
            raise ValueError(f"Darknet: needs (N, {self.shape[0]}, H, W), not {x.shape}")
        maps, results = {0: x}, []
        for i, stage in enumerate(self.layers):
            with Section(*self._places[i]).blamed():
                maps[i + 1] = x = stage(*(maps[k] for k in stage.sources))
            maps = {k: t for k, t in maps.items() if self._last_readers.get(k, 0) > i}
            results += [x] * isinstance(stage, Head)
        return results or [x]

    def _decoded(self, results: list[Tensor], size: Shape) -> Any:
        if heads := self._heads():
            return [head.decoded(y, size) for head, y in zip(heads, results, strict=True)]
        return results[0].flatten(1) if results[0].shape[2:] == (1, 1) else results[0]

    def forward(self, x: Tensor) -> Any:
        """The boxes, or the last layer's result."""
        return self._decoded(self._results(x), x.shape[2:])

    def train_one_batch(self, x: Tensor, y: Tensor) -> tuple[Any, Tensor]:
        """Returns (output, loss). A detector's `y` is (N, boxes, 5), padded with rows of zeros.

        A row has the class, the centre's x and y, the width and the height, as in YOLO's files.
        """
        check_optimizer(self)
        if (heads := self._trainable_heads()) and isinstance(y, Tensor) and y.shape[2:] == (5,):
            check_boxes(y, min(head.classes for head in heads))
        out = self._decoded(results := self._results(x), x.shape[2:])
        if heads:
            check_tensors("Darknet", y)
            if y.ndim() != 3 or y.shape[::2] != (len(x), 5) or not y.size():
                raise ValueError(f"Darknet: the boxes must be ({len(x)}, boxes, 5), not {y.shape}")
            parts = zip(heads, results, out, strict=True)
            loss = autograd.sum(*(yolo_loss(*part, y, x.shape[2:]) for part in parts))
        else:
            loss = self.loss(out, y)
        self.optimizer(loss)
        return out, loss

    def _trainable_heads(self) -> list[Anchored]:
        heads = [x for x in self._heads() if isinstance(x, Anchored) and not x.tree]
        if len(heads) < len(self._heads()):
            raise ValueError("only [yolo] layers, and [region] ones without a tree, can be trained")
        return heads

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """If it is no detector: the cross-entropy after [softmax], or else the squared error."""
        if any(isinstance(x, _heads.Softmax) for x in self.layers[-2:]):
            total = out.sum(1).log().mean()  # which is not 0 for a tree or groups
            return autograd.sub(autograd.softmax_cross_entropy((out + 1e-30).log(), y), total)
        return autograd.mse_loss(out, y)
