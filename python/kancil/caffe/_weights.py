"""Loading and saving. A `.caffemodel` is a net's message, with blobs in its layers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._checkpoint.atomic import replacing
from kancil._checkpoint.files import FilePath, naming
from kancil._engine import checks
from kancil._extras import require
from kancil._graph.sketch import sketch
from kancil.caffe._net import KNOWN, Caffe
from kancil.caffe._prototxt import Spec, read_prototxt
from kancil.caffe._schema import net_class
from kancil.caffe._step import Store, Tally
from kancil.device import Device, get_default_device


def _array(name: str, blob: Any) -> NDArray[Any]:
    old = blob.num, blob.channels, blob.height, blob.width
    shape, values = old if any(old) else tuple(blob.shape.dim), blob.data or blob.double_data
    if min(shape, default=1) < 1 or math.prod(shape) != len(values):
        raise ValueError(f"layer {name!r} has a blob of shape {shape} with {len(values):,} values")
    if not np.isfinite(array := np.asarray(values, np.float32)).all():
        raise ValueError(f"layer {name!r} has NaN or infinity")
    return array.reshape(shape)


def _read(path: Path, specs: Sequence[Spec]) -> dict[int, list[NDArray[Any]]]:
    """The blobs of each spec, by its `id`. Layers of one name are matched in their order."""
    if path.stat().st_size >= 2**31 or not path.is_file():
        raise ValueError("must be a regular file below 2 GiB")
    try:
        net = net_class().FromString(path.read_bytes())
    except require("google.protobuf.message", "onnx").DecodeError:
        raise ValueError("is no .caffemodel, or is cut short") from None
    named, found = defaultdict(list), {}
    for layer in *net.layer, *(x.layer if x.HasField("layer") else x for x in net.layers):
        named[layer.name].append(layer.blobs)
    for spec in specs:
        blobs = named[spec.name].pop(0) if named[spec.name] else []
        found[id(spec)] = arrays = [_array(spec.name, blob) for blob in blobs]
        if spec.type == "BatchNorm" and len(arrays) == 3 and arrays[2].size == 1:
            weight = arrays.pop().item()  # the statistics are sums, of this weight
            arrays[:] = [x / np.float32(weight or np.inf) for x in arrays]
    if not any(found.values()):
        raise ValueError("has no weights for any layer of the .prototxt")
    return found


def _sketched(net: Caffe, store: Store | Tally, device: Device | None) -> None:
    for step in net.layers.values():
        step.store = store
    sketch(net.forward, [*net.inputs.values()], device or get_default_device())
    for step in net.layers.values():
        del step.store


def load(
    prototxt: FilePath,
    caffemodel: FilePath | None = None,
    *,
    strict: bool = True,
    device: Device | None = None,
) -> Caffe:
    """The net of a deploy file, in eval mode and recorded. Without weights, its fillers run.

    Without `strict`, so do those of any layer that the weights lack, as when Caffe fine-tunes.
    """
    op, found = "caffe.load", {}
    with naming(op, prototxt):
        inputs, specs = read_prototxt(Path(prototxt), KNOWN)
        _sketched(Caffe(inputs, specs), Tally(), device)
    if caffemodel is not None:
        with naming(op, caffemodel):
            found = _read(Path(caffemodel), specs)

    def stored(spec: Spec, i: int) -> NDArray[Any] | None:
        return next(iter(found.get(id(spec), [])[i:]), None)

    store = Store(stored, checks.flag(op, "strict", strict) and bool(found))
    with naming(op, prototxt):
        _sketched(net := Caffe(inputs, specs), store, device)
        for step in net.layers.values():
            if (count := len(found.get(id(step.spec), []))) > len(step.names):
                raise step.spec.refuse(f"has {len(step.names)} blobs, but {count} in the weights")
    net.graph(True)
    return net


def save(net: Caffe, caffemodel: FilePath) -> None:
    """Writes the weights for the `.prototxt` that was loaded, in Caffe's newer format."""
    if not isinstance(net, Caffe):
        raise TypeError(f"caffe.save: needs what caffe.load returns, not {type(net).__name__}")
    message = net_class()()
    for step in net.layers.values():
        layer = message.layer.add(name=step.spec.name, type=step.spec.type)
        arrays = [getattr(step, name).numpy() for name in step.names]
        for array in arrays + [np.ones(1)] * (step.spec.type == "BatchNorm"):
            layer.blobs.add(shape={"dim": array.shape}, data=array.ravel().tolist())
    with replacing(caffemodel) as file:
        file.write(message.SerializeToString())
