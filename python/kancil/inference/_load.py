"""A trained network that is ready to serve."""

from __future__ import annotations

import contextlib
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kancil._checkpoint import files
from kancil._engine.ir import Shape, Value
from kancil._engine.mode import Mode, setting
from kancil._extras import require
from kancil.device import Device, create_cpu_device
from kancil.model import Model
from kancil.tensor import from_numpy


class Loaded:
    """What `load` returns. It takes an array for each input, and gives an array, or a list of them.

    `net` is the Model, `shapes` has its inputs' with None for free extents, and `metadata` the
    file's strings, such as a run's `classes` and `preprocessing` in JSON.
    """

    def __init__(
        self,
        net: Model,
        device: Device,
        shapes: list[Any],
        metadata: dict[str, str],
        rep: Any = None,
    ) -> None:
        self.net, self.shapes, self.metadata = net, shapes, metadata
        self._device, self._rep = device, rep

    def __call__(self, *inputs: ArrayLike) -> Any:
        xs = [from_numpy(x, self._device) for x in inputs]
        if not self._rep and [x.shape[1:2] for x in xs] != [shape[1:2] for shape in self.shapes]:
            raise ValueError(f"the network takes {self.shapes}, not {[x.shape for x in xs]}")
        with setting("gradients", False):
            try:
                result = self.net(*xs)
            except (RuntimeError, ValueError) as error:
                if Value.absence not in str(error):
                    raise
                self.net.graph(False)  # its shapes depend on values
                result = self.net(*xs)
        ys = [y.numpy() for y in (result if isinstance(result, list) else [result])]
        if self._rep:
            dtypes = self._dtypes(self._rep.outputs)
            ys = [np.asarray(y, dtype) for y, dtype in zip(ys, dtypes, strict=True)]
        return ys[0] if len(ys) == 1 else ys

    def _dtypes(self, ports: list[Any]) -> list[Any]:
        return [self._rep._body.dtypes.get(port.name) for port in ports]

    def warm_up(self, *shapes: Shape) -> None:
        """Records the step for inputs of these shapes now, and not in the first such call."""
        dtypes = iter(self._dtypes(self._rep.inputs) if self._rep else [])
        zeros = [np.zeros(shape, next(dtypes, np.float32)) for shape in shapes]
        for _ in range(2):  # a shape may have to recur
            self(*zeros)
            steps = self.net._replayer.recorded[:1] if self.net._replayer else []
            if all([x.shape for x in step.shapes[1]] == [*shapes] for step in steps):
                break


def _of_onnx(path: Path, device: Device) -> Loaded:
    require("onnx", "onnx")
    from kancil.sonnx._backend import SONNXModel

    source: Any = path
    if zipfile.is_zipfile(path) or path.suffix == ".safetensors":
        from kancil.inference._quantized import STATE, from_words

        with files.naming("load", path):
            if (words := files.read(path).get(STATE)) is None:
                raise ValueError(
                    "is a checkpoint, which needs its model's source: export it as ONNX"
                )
            source = from_words(words)
    net = SONNXModel(source, device)
    net.training, net.graph_mode, rep = False, True, net.sg_ir
    shapes = [
        x.shape and tuple(n if isinstance(n, int) else None for n in x.shape) for x in rep.inputs
    ]
    return Loaded(net, device, shapes, rep.metadata, rep)


def _of_run(path: Path, threads: int | None) -> Loaded:
    from kancil._cli import tasks, trained

    mode = Mode.default_training
    try:
        use = tasks.use(run := trained.Trained(path, "best", threads))
    finally:
        Mode.default_training = mode
    return Loaded(use.net, run.dev, [(None, *use.shape)], run.metadata())


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Loaded:
    """An `.onnx` file, a run folder or a quantized model's checkpoint, as a function of arrays.

    It needs none of the model's source, and any number of threads may call it at once. It is
    warmed up for the shapes that the file gives, with a batch of 1 where that is free.
    """
    if (path := Path(path)).is_dir():
        loaded = _of_run(path, threads)
    else:
        loaded = _of_onnx(path, create_cpu_device(threads=threads))
    if all(shape is not None and None not in shape[1:] for shape in loaded.shapes):
        with contextlib.suppress(ValueError):  # it may refuse zeros
            loaded.warm_up(
                *(tuple(1 if n is None else n for n in shape) for shape in loaded.shapes)
            )
    return loaded
