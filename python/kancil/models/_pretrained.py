"""Weights with PyTorch's names and shapes, from a file, a folder or the Hugging Face Hub."""

from __future__ import annotations

import os
import warnings

import numpy as np

from kancil._checkpoint import files
from kancil._checkpoint.format import Arrays
from kancil._checkpoint.states import check_match, made_states
from kancil.layer import Identity, Layer, Linear
from kancil.models._base import Classifier
from kancil.models._config import check_network, inputs_of
from kancil.models._weight_files import read_config, read_weights

_OP = "load_pretrained"
_LEAVES = {"W": "weight", "scale": "weight", "b": "bias"}
# What DataParallel and torch.compile put before the names of what they wrap.
_WRAPPERS = ("module", "_orig_mod")


def load_pretrained(net: Layer, source: str | os.PathLike[str]) -> None:
    """Sets a compiled model's weights from safetensors with timm's or torchvision's names.

    `source` is a file, a folder, or a Hugging Face id such as "timm/resnet18.a1_in1k". If the
    model's last Linear layer has another number of classes, it keeps its fresh weights, with a
    warning. Any other mismatch raises ValueError with the names, and leaves the model unchanged.
    So does a config.json that gives another architecture than that of a ready-made network.
    """
    if not isinstance(net, Layer):
        raise TypeError(f"{_OP}: needs a model, then a source, not {type(net).__name__} first")
    made_states(_OP, net)
    with files.naming(_OP, source):
        if not (isinstance(net, Classifier) and net._form.name):
            return assign(net, read_weights(source), source)
        check_network(config := read_config(source), net._form.name, net._pooling)
        inputs = inputs_of(config, net.preprocessing)
        assign(net, read_weights(source), source)
        net.preprocessing = inputs


def assign(net: Layer, arrays: Arrays, source: object = None) -> None:
    """With a `source`, it warns of a fresh head."""
    states = made_states(_OP, net)
    linears = [x for x in net._descendants() if isinstance(x, Linear) and x._initialized]
    names = {id(t): _pytorch_name(name) for name, t in states.items()}
    wanted = {names[id(t)]: t for t in states.values()}
    saved = plain_names(arrays, set(wanted))
    if isinstance(net, Classifier):  # the parts that it was made without
        absent = tuple(f"{path}." for path, x in net.named_layers() if isinstance(x, Identity))
        saved = {name: array for name, array in saved.items() if not name.startswith(absent)}
    for name in {names[id(linear.W)] for linear in linears} & saved.keys():
        saved[name] = saved[name].T
    notice = None
    if linears and not (isinstance(net, Classifier) and not net.num_classes):
        head = linears[-1]
        features, classes = head.W.shape
        weight = saved.get(names[id(head.W)])
        headless = weight is None and isinstance(net, Classifier)
        shape = (features, 0) if headless else np.shape(weight)  # type: ignore[arg-type]
        if shape[:-1] == (features,) and shape[1] != classes:
            notice = (
                f"{_OP}: {source} has {shape[1]} classes and the model {classes}, "
                f"so {head.name} is a fresh head, which needs training"
            )
            for t in head.get_states().values():
                del wanted[names[id(t)]]
                saved.pop(names[id(t)], None)
    check_match(wanted, saved)
    if notice and source is not None:
        warnings.warn(notice, stacklevel=4)
    net.set_states({k: saved[names[id(t)]] for k, t in states.items() if names[id(t)] in saved})


def _pytorch_name(name: str) -> str:
    path, dot, leaf = name.rpartition(".")
    return path + dot + _LEAVES.get(leaf, leaf)


def plain_names(arrays: Arrays, wanted: set[str]) -> Arrays:
    renamed: Arrays = {}
    names = {name: _unwrapped(name, wanted) for name in arrays}
    is_timms = "conv_stem.weight" in names.values() and "features.0.0.weight" in wanted
    for name, array in arrays.items():
        path, dot, leaf = names[name].rpartition(".")
        ours = (_TIMM_MOBILENET_V2.get(path, path) if is_timms else path) + dot + leaf
        if ours in renamed:
            raise ValueError(f"has two arrays for {ours}, of which one is {name}")
        if leaf != "num_batches_tracked":
            renamed[ours] = array
    return renamed


def _unwrapped(name: str, wanted: set[str]) -> str:
    """The model may have an attribute of a wrapper's name."""
    parts = name.split(".")
    while ".".join(parts) not in wanted and (found := [x for x in parts if x in _WRAPPERS]):
        parts.remove(found[0])
    return ".".join(parts)


def _timm_mobilenet_v2() -> dict[str, str]:
    """torchvision's path for each of timm's. For ResNets the two agree."""
    paths = {"conv_stem": "features.0.0", "bn1": "features.0.1", "classifier": "classifier.1"}
    paths |= {"conv_head": "features.18.0", "bn2": "features.18.1"}
    first = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
    later = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1"}
    later |= {"conv_pwl": "2", "bn3": "3"}
    blocks = [f"{stage}.{i}" for stage, n in enumerate((1, 2, 3, 4, 3, 3, 1)) for i in range(n)]
    for number, block in enumerate(blocks, 1):
        for theirs, ours in (first if number == 1 else later).items():
            paths[f"blocks.{block}.{theirs}"] = f"features.{number}.conv.{ours}"
    return paths


_TIMM_MOBILENET_V2 = _timm_mobilenet_v2()
