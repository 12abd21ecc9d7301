"""Weights with PyTorch's names and shapes, from a file, a folder or the Hugging Face Hub."""

from __future__ import annotations

import errno
import os
import re
import warnings
from pathlib import Path

from kancil._checkpoint import files
from kancil._checkpoint.format import PICKLED, Arrays
from kancil._checkpoint.safetensors_file import SUFFIX
from kancil._checkpoint.states import check_match, made_states
from kancil._extras import require
from kancil.layer import Layer, Linear

_OP = "load_pretrained"
_USUAL_FILE = "model.safetensors"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LEAVES = {"W": "weight", "scale": "weight", "b": "bias"}
# What DataParallel and torch.compile put before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def load_pretrained(net: Layer, source: str | os.PathLike[str]) -> None:
    """Sets a compiled model's weights from safetensors with timm's or torchvision's names.

    `source` is a file, a folder, or a Hugging Face id such as "timm/resnet18.a1_in1k". If the
    model's last Linear layer has another number of classes, it keeps its fresh weights, with a
    warning. Any other mismatch raises ValueError with the names, and leaves the model unchanged.
    """
    if not isinstance(net, Layer):
        raise TypeError(f"{_OP}: needs a model, then a source, not {type(net).__name__} first")
    states = made_states(_OP, net)
    linears = [x for x in net._descendants() if isinstance(x, Linear) and x._initialized]
    names = {id(t): _pytorch_name(name) for name, t in states.items()}
    wanted = {names[id(t)]: t for t in states.values()}
    notice = None
    with files.naming(_OP, source):
        saved = _with_torchvision_names(files.read(_locate(source)), set(wanted))
        for name in {names[id(linear.W)] for linear in linears} & saved.keys():
            saved[name] = saved[name].T
        if linears and (weight := saved.get(names[id(linears[-1].W)])) is not None:
            head = linears[-1]
            features, classes = head.W.shape
            if weight.ndim == 2 and weight.shape[0] == features and weight.shape[1] != classes:
                notice = (
                    f"{_OP}: {source} has {weight.shape[1]} classes and the model {classes}, "
                    f"so {head.name} is a fresh head, which needs training"
                )
                for t in head.get_states().values():
                    del wanted[names[id(t)]]
                    saved.pop(names[id(t)], None)
        check_match(wanted, saved)
        if notice:
            warnings.warn(notice, stacklevel=2)
        net.set_states({k: saved[names[id(t)]] for k, t in states.items() if names[id(t)] in saved})


def _pytorch_name(name: str) -> str:
    path, dot, leaf = name.rpartition(".")
    return path + dot + _LEAVES.get(leaf, leaf)


def _with_torchvision_names(arrays: Arrays, wanted: set[str]) -> Arrays:
    renamed = {}
    for name, array in arrays.items():
        path, dot, leaf = (name if name in wanted else _WRAPPERS.sub("", name)).rpartition(".")
        if "conv_stem.weight" in arrays and "features.0.0.weight" in wanted:
            path = _TIMM_MOBILENET_V2.get(path, path)
        if leaf != "num_batches_tracked":
            renamed[path + dot + leaf] = array
    return renamed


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


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if path.is_dir():
        return _in_folder(path)
    is_file = path.exists() or path.suffix.lower() in (SUFFIX, ".zip", *_PICKLE_SUFFIXES)
    if is_file or not isinstance(source, str):
        return path
    if not _HUB_ID.fullmatch(source):
        problem = "No such file or folder, nor a Hugging Face id like timm/resnet18.a1_in1k"
        raise FileNotFoundError(errno.ENOENT, problem, source)
    require("safetensors", "pretrained")
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(source, _USUAL_FILE))
    except Exception as error:  # those of its HTTP client too, which have no common base
        raise OSError(
            f"{_OP}: {source} is no file or folder, and its {_USUAL_FILE} could not be fetched "
            f"from the Hugging Face Hub: {' '.join(str(error).split())}"
        ) from error


def _in_folder(folder: Path) -> Path:
    # Hidden files are passed over: macOS leaves a "._name" beside each file it copies.
    visible = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    found = [p for p in visible if p.suffix.lower() == SUFFIX]
    if folder / _USUAL_FILE in found:
        return folder / _USUAL_FILE
    if len(found) > 1:
        raise ValueError(f"has several weight files ({', '.join(p.name for p in found)}): name one")
    if found:
        return found[0]
    if pickles := [p.name for p in visible if p.suffix.lower() in _PICKLE_SUFFIXES]:
        raise ValueError(f"has no {SUFFIX} file, and {pickles[0]} presumably {PICKLED}")
    raise FileNotFoundError(errno.ENOENT, f"No {SUFFIX} file in the folder", os.fspath(folder))
