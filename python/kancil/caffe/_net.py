"""A net from its layers."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from kancil import autograd
from kancil._engine.ir import Shape
from kancil._engine.mode import current
from kancil.caffe._layers import LAYERS, batch_norm
from kancil.caffe._prototxt import Spec
from kancil.caffe._ssd import check_detection, detections
from kancil.caffe._step import Step
from kancil.model import Model
from kancil.model._stepping import check_optimizer
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

KNOWN = {*LAYERS, "Input", "DetectionOutput"}


def _outputs(inputs: Sequence[str], specs: Sequence[Spec]) -> list[str]:
    """The blobs that nothing reads."""
    made, unread = set(inputs), dict.fromkeys(inputs)
    for spec in specs:
        if missing := [name for name in spec.bottoms if name not in made]:
            raise spec.refuse(f"reads {missing}, which no layer before it makes")
        function: Any = LAYERS.get(spec.type, lambda step, p, offsets, scores, priors: None)
        try:
            inspect.signature(function).bind(None, None, *spec.bottoms or [None] * 9999)
        except TypeError:
            raise spec.refuse(f"cannot take {len(spec.bottoms)} bottoms") from None
        for name in spec.bottoms:
            unread.pop(name, None)
        unread |= dict.fromkeys(spec.tops)
        made.update(spec.tops if spec.type in LAYERS else ())
    return [*unread]


def _scales(specs: Sequence[Spec], i: int) -> bool:
    """Whether that layer is a batch norm, and only the next one reads it, to scale its channels."""
    if [x.type for x in specs[i : i + 2]] != ["BatchNorm", "Scale"]:
        return False
    norm, scale = specs[i : i + 2]
    alone = scale.tops == norm.tops or all(
        {*norm.tops}.isdisjoint(x.bottoms) for x in specs[i + 2 :]
    )
    return (
        alone and scale.bottoms == norm.tops and scale.settings.axis == scale.settings.num_axes == 1
    )


class Caffe(Model):
    """What `load` returns. It takes a Tensor for each input, and gives a dict of the output blobs.

    `inputs` has the names and shapes in the file, and `layers` each layer by its name. SSD's
    DetectionOutput runs on the host when the model is called in eval mode. `forward`, and so
    training and export, give that layer's bottoms in its place.
    """

    _training = False

    def __init__(self, inputs: dict[str, Shape], specs: Sequence[Spec]) -> None:
        self.inputs, self._outputs = inputs, _outputs([*inputs], specs)
        self.layers: dict[str, Step] = {}
        for spec in specs:
            name = spec.name if spec.name not in self.layers else f"{spec.name}#{len(self.layers)}"
            self.layers[name] = Step(spec)
        self._joined = frozenset(i for i in range(len(specs)) if _scales(specs, i))
        self._finders = tuple(spec for spec in specs if spec.type == "DetectionOutput")
        self._last_readers = {name: i for i, spec in enumerate(specs) for name in spec.bottoms}

    def _asked(self, outputs: Sequence[str] | None) -> Sequence[str]:
        return [outputs] if isinstance(outputs, str) else outputs or self._outputs

    def forward(self, *inputs: Tensor, outputs: Sequence[str] | None = None) -> dict[str, Tensor]:
        """`outputs` names other blobs to return."""
        check_tensors("Caffe", *inputs)
        if [x.ndim() for x in inputs] != [*map(len, self.inputs.values())]:
            raise ValueError(
                f"Caffe: the inputs are {self.inputs}, not {[x.shape for x in inputs]}"
            )
        raw = {top: spec.bottoms for spec in self._finders for top in spec.tops}
        wanted = [name for top in self._asked(outputs) for name in raw.get(top, [top])]
        blobs, steps = dict(zip(self.inputs, inputs, strict=True)), [*self.layers.values()]
        for i, step in enumerate(steps):
            if i - 1 in self._joined:
                continue
            spec, xs = step.spec, [blobs[name] for name in step.spec.bottoms]
            try:
                if spec.type == "DetectionOutput":
                    check_detection(spec.settings, *xs)
                    continue
                if i in self._joined:
                    blobs = {k: t for k, t in blobs.items() if k not in spec.tops}
                    y = batch_norm(step, spec.settings, xs[0], steps[i + 1])
                    tops = steps[i + 1].spec.tops
                else:
                    y, tops = LAYERS[spec.type](step, spec.settings, *xs), spec.tops
                if len(ys := [y] if isinstance(y, Tensor) else y) != len(tops):
                    raise ValueError(f"has {len(tops)} tops, but gives {len(ys)}")
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise spec.refuse(error) from None
            blobs.update(zip(tops, ys, strict=True))
            blobs = {
                k: t for k, t in blobs.items() if self._last_readers.get(k, 0) > i or k in wanted
            }
        if missing := [name for name in wanted if name not in blobs]:
            raise ValueError(f"Caffe: there is no blob {missing}, or it is inside a batch norm")
        return {name: blobs[name] for name in wanted}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inner = self._training or current.training is not None or current.scope.records
        blobs = super().__call__(*args, **kwargs)
        if inner or not self._finders:
            return blobs
        asked = self._asked(kwargs.get("outputs"))
        for spec in (x for x in self._finders if {*x.tops} & {*asked}):
            found = detections(spec.settings, *(blobs[name] for name in spec.bottoms))
            blobs = blobs | dict.fromkeys(spec.tops, found)
        return {name: blobs[name] for name in asked}

    def train_one_batch(self, *args: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Takes the inputs and then the targets, and returns (outputs, loss)."""
        check_optimizer(self)
        out = self.forward(*args[: len(self.inputs)])
        self.optimizer(loss := self.loss(out, *args[len(self.inputs) :]))
        return out, loss

    def loss(self, out: dict[str, Tensor], *targets: Tensor) -> Tensor:
        """Summed over the outputs, each with its target. Assign another function to train on that.

        It is the cross-entropy after Softmax or for class indices, and else the squared error.
        """
        if len(targets) != len(out):
            raise ValueError(f"Caffe: needs a target for each of {[*out]}, not {len(targets)}")
        makers = {top: x.spec for x in self.layers.values() for top in x.spec.tops}

        def cost(name: str, y: Tensor) -> Tensor:
            x, maker = out[name], makers.get(name)
            if maker and maker.type == "Softmax":
                axis = maker.settings.axis % x.ndim()
                order = [i for i in range(x.ndim()) if i != axis]
                order.insert(1, axis)
                y = y.permute(order) if y.shape == x.shape else y
                x = (x.permute(order) + 1e-30).log()
            elif y.shape == x.shape:
                return autograd.mse_loss(x, y)
            pooled = y.ndim() <= 2 and {*x.shape[2:]} == {1}
            return autograd.softmax_cross_entropy(x.flatten(1) if pooled else x, y)

        return autograd.sum(*map(cost, out, targets))
