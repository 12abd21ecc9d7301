"""An int8 model, and making one from a float one."""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, helper

from kancil._checkpoint import files
from kancil._engine.dispatch import immediately
from kancil._engine.mode import setting
from kancil._graph.structure import map_leaves, take_tensors
from kancil._ops.int8 import UNTRAINABLE
from kancil.device import Device
from kancil.inference._choose import Verdict, quantize_network
from kancil.inference._mode import evaluating
from kancil.inference._network import Array, Network
from kancil.layer import Layer
from kancil.model import Model
from kancil.sonnx._backend import SingaRep, SONNXModel
from kancil.sonnx._export import freest
from kancil.tensor import Tensor, from_numpy
from kancil.tensor._base import check_tensors
from kancil.tensor._convert import by_value

STATE, _NOTES = "int8_onnx", "kancil_int8"
_MOST_BYTES, _MOST_BATCHES = 1 << 29, 1024  # that calibration reads
_CHUNK_VALUES = 1 << 19


def _as_words(model: ModelProto) -> Array:
    content = model.SerializeToString()
    return np.frombuffer(
        len(content).to_bytes(4, "little") + content + bytes(-len(content) % 4), "<i4"
    )


def from_words(words: Array) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(words.astype("<i4")[1:].tobytes()[: words[0]])
    except (DecodeError, IndexError):
        raise ValueError(f"its {STATE} is not a quantized model") from None
    return model


class Quantized(Model):
    """What `quantize` returns. It is always in eval mode, and recorded.

    `layers` has each layer's name, whether it is int8, and the error that int8 there brings to the
    outputs, relative to their deviation. `agreement` is the share of the calibration inputs whose
    top class is the float model's. `report()` gives both as text.
    """

    _training = False
    int8_onnx: Tensor

    def __init__(self, model: ModelProto, device: Device | None = None) -> None:
        self.register_buffer(STATE, from_numpy(_as_words(model), device))
        self._open()
        self.graph(True)

    def _open(self) -> None:
        words = self.int8_onnx
        rep = SingaRep(from_words(words.numpy()), words.device)
        notes = json.loads(rep.metadata[_NOTES])
        rep.is_graph, self._rep, self._opened = True, rep, words._slot.value
        self._results, self.agreement = notes["results"], notes["agreement"]
        self.layers = [Verdict(*row) for row in notes["layers"]]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rep": None, "_opened": None}

    def forward(self, *inputs: Tensor) -> Any:
        """It returns what the float model does, with lists for tuples."""
        check_tensors("Quantized", *inputs)
        if self._opened is not self.int8_onnx._slot.value:
            with immediately():
                self._open()
        with setting("training", False):
            ys = self._rep.run(inputs)
        return map_leaves(self._results, lambda i: None if i is None else ys[i])

    def train(self, mode: bool = True) -> Quantized:
        """It raises, unless `mode` is False."""
        if mode:
            raise RuntimeError(f"train: {UNTRAINABLE}")
        return super().train(False)

    def train_one_batch(self, *args: Any, **kwargs: Any) -> Any:
        """It raises."""
        raise RuntimeError(f"train_one_batch: {UNTRAINABLE}")

    def load_states(self, fpath: Any, **options: Any) -> dict[str, Any]:
        """Becomes the quantized model that the file holds."""
        with files.naming("load_states", fpath):
            if (words := files.read(fpath).get(STATE)) is None:
                raise ValueError("holds no quantized model")
        old = self.int8_onnx
        self.register_buffer(STATE, Tensor(words.shape, old.device, old.dtype))
        try:
            aux = super().load_states(fpath, **options)
            self._open()
        except BaseException:
            self.register_buffer(STATE, old)
            raise
        return aux

    def report(self) -> str:
        """A line for each layer, and the agreement."""
        width = max((len(x.layer) for x in self.layers), default=5)
        lines = [f"{'Layer':{width}}  Runs in  Error"]
        lines += [
            f"{x.layer:{width}}  {'int8' if x.int8 else 'float32':7}  "
            + ("unknown" if np.isnan(x.error) else f"{x.error:.1%}")
            for x in self.layers
        ]
        count = sum(x.int8 for x in self.layers)
        agrees = f"{self.agreement:.1%} of the calibration inputs keep their top class."
        return "\n".join([*lines, "", f"{count} of {len(self.layers)} layers are int8. {agrees}"])


def _input_count(net: Any) -> int | None:
    if type(net).forward is SONNXModel.forward:
        return len(net.sg_ir.inputs)
    if type(net).__module__ == "kancil.pytorch._module":  # whose import needs PyTorch
        return len(net._source._dtypes)
    kinds = [p.kind for p in inspect.signature(net.forward).parameters.values()]
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) or None


def _arrays(net: Layer, batches: Iterable[Any]) -> Iterator[list[Array]]:
    """Of (images, labels), what `forward` does not take is left out."""
    if isinstance(batches, np.ndarray | Tensor):
        raise TypeError("quantize: batches must be several, as in [x], and not one array")
    count, taken = _input_count(net), 0
    for i, batch in enumerate(itertools.islice(batches, _MOST_BATCHES)):
        given = batch[:count] if isinstance(batch, tuple | list) else [batch]
        arrays = [np.array(by_value("quantize", x)) for x in given]
        if not all(np.isfinite(x).all() for x in arrays):
            raise ValueError(f"quantize: calibration batch {i} has NaN or infinity")
        if arrays and all(x.size for x in arrays):
            yield arrays
        if (taken := taken + sum(x.nbytes for x in arrays)) >= _MOST_BYTES:
            return


def _chunks(batches: list[list[Array]]) -> Iterator[list[Array]]:
    """Few samples at a time, since calibration keeps every tensor and its gradient."""
    for arrays in batches:
        count = len(arrays[0]) if arrays[0].ndim else 1
        step = max(_CHUNK_VALUES * count // arrays[0].size, 1)
        for start in range(0, count, step):
            yield [x[start : start + step] if x.shape[:1] == (count,) else x for x in arrays]


def quantize(net: Layer, batches: Iterable[Any]) -> Quantized:
    """An int8 model that computes `net.forward`, calibrated on some batches of its inputs.

    A batch is an array, or a tuple for several inputs. A few dozen typical samples are enough, and
    at most 512 MiB or 1,024 batches are read. A layer that int8 would damage stays in float32.
    """
    if not isinstance(net, Layer) or isinstance(net, Quantized):
        raise TypeError(f"quantize: needs a float Model or Layer, not {type(net).__name__}")
    if not (given := list(_arrays(net, batches))):
        raise ValueError("quantize: needs at least one calibration batch that is not empty")
    if net._awaits_input() or not (held := [*net._held_tensors().values()]):
        raise ValueError("quantize: the model has no weights yet, or they are already quantized")
    device, places = held[0].device, itertools.count()
    model, free = freest(net, [from_numpy(x, device) for x in given[0]])
    chunks, expected = list(_chunks(given)) if free else given, []
    with evaluating(net):
        for chunk in chunks:
            result = net.forward(*(from_numpy(x, device) for x in chunk))
            expected.append(_top(result))
    network = Network(model)
    if not network.layers():
        raise ValueError("quantize: the model has no convolution or product with stored weights")
    verdicts = quantize_network(network, chunks, device)
    results = map_leaves(result, lambda y: None if y is None else next(places))
    notes, model = {"results": results, "layers": verdicts, "agreement": 0.0}, network.proto()
    helper.set_model_props(model, {_NOTES: json.dumps(notes)})
    trial = Quantized(model, device)
    with evaluating(trial):
        actual = [_top(trial(*(from_numpy(x, device) for x in chunk))) for chunk in chunks]
    notes["agreement"] = float(np.mean(np.concatenate(actual) == np.concatenate(expected)))
    helper.set_model_props(model, {_NOTES: json.dumps(notes)})
    return Quantized(model, device)


def _top(result: Any) -> Array:
    """Along the first output's channels, or the last of three axes. One channel has a sign."""
    y = take_tensors(result)[1][0].numpy()
    axis = -1 if y.ndim == 3 else 1
    return np.ravel(y.argmax(axis) if y.ndim > 1 and y.shape[axis] > 1 else y > 0)
