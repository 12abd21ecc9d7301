"""Loading and saving. A `.weights` file is a header, and then each layer's float32 values."""

from __future__ import annotations

import itertools
import struct
from pathlib import Path

import numpy as np

from kancil._checkpoint.atomic import replacing
from kancil._checkpoint.files import FilePath, naming
from kancil._engine import checks
from kancil._graph.sketch import sketch
from kancil.darknet._cfg import MOST_MIB, Section, parse
from kancil.darknet._layers import Connected, Convolutional, Stage
from kancil.darknet._net import Darknet
from kancil.data._text import read_text
from kancil.device import Device, get_default_device
from kancil.tensor import Tensor

_NEW_HEADER = struct.pack("<3iq", 0, 2, 5, 0)  # major, minor, revision, and the images seen
_RARE = -5.0  # the first logit of objectness


def _is_turned(header: bytes, stage: Stage, t: Tensor) -> bool:
    """The oldest files have (inputs, outputs) in a connected layer."""
    return (
        max(struct.unpack_from("<2i", header)) > 1000
        and isinstance(stage, Connected)
        and (t is stage.W)
    )


def read_cfg(path: Path) -> list[Section]:
    sections = parse(read_text(path, MOST_MIB, "replace"))
    for s in sections:
        if tree := s.options.get("tree"):  # Darknet starts from the folder above its cfg/
            near = [folder / tree for folder in path.absolute().parents[:2]]
            near += [path.absolute().parent.parent / "data" / Path(tree).name]
            s.options["tree"] = str(next(filter(Path.is_file, near), tree))
    return sections


def _checked_header(path: Path, net: Darknet, backbone: bool) -> tuple[bytes, int]:
    """Also how many layers the file fills."""
    size, ends = path.stat().st_size, [0, *itertools.accumulate(4 * x.count for x in net.layers)]
    if not path.is_file() or size < 16:
        raise ValueError(f"has {size} bytes, but the .cfg needs {20 + ends[-1]:,}")
    with open(path, "rb") as file:
        major, minor = struct.unpack_from("<2i", header := file.read(20))
    header = header[: 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16]
    if (body := size - len(header)) != ends[-1] and not (backbone and body and body in ends):
        hint = ": for a backbone's weights, give backbone=True" if body and body in ends else ""
        raise ValueError(f"has {size:,} bytes, but the .cfg needs {len(header) + ends[-1]:,}{hint}")
    return header, ends.index(body)


def _refitted(sections: list[Section], classes: int) -> list[int]:
    """Returns the layers that give the new classes."""
    changed = []
    for i, (before, s) in enumerate(itertools.pairwise(sections), -1):
        if s.kind in ("yolo", "region"):
            if before.kind != "convolutional" or "tree" in s.options:
                raise s.refuse("needs a convolution before it, and no tree, to take other classes")
            anchors = len(s.numbers("mask")) or s.count("num")
            before.options["filters"] = str(anchors * (5 + classes))
            s.options["classes"] = str(classes)
            changed.append(i)
    if not changed:
        raise ValueError("has no [yolo] or [region] layer, whose classes could be changed")
    return changed


def built(net: Darknet, device: Device) -> Darknet:
    """With random weights, recorded."""
    sketch(net.forward, [(1, *net.shape)], device)
    for before, stage in itertools.pairwise(net.layers):
        if stage in net._heads() and isinstance(before, Convolutional) and before.b is not None:
            before.W.gaussian(0, 0.01)
            objectness = np.arange(before.b.size()) % (5 + stage.classes) == 4
            before.b.copy_from_numpy(np.float32(objectness * _RARE))
    net.graph(True)
    return net


def load(
    cfg: FilePath,
    weights: FilePath | None = None,
    *,
    classes: int | None = None,
    size: int | None = None,
    backbone: bool = False,
    device: Device | None = None,
) -> Darknet:
    """The network of a `.cfg` file, in eval mode and recorded. Without `weights` they are random.

    With `classes`, its detection layers start afresh, for so many. With that or `backbone`, the
    weights may end after any layer, as those that are published for fine-tuning do. `size`
    replaces its width and height.
    """
    op, fresh, count = "darknet.load", [], 0
    with naming(op, cfg):
        stored = Darknet(sections := read_cfg(Path(cfg)))
        if classes is not None:
            fresh = _refitted(sections, checks.integer(op, "classes", classes))
        if size is not None:
            side = str(checks.integer(op, "size", size))
            sections[0].options |= {"width": side, "height": side}
        net = Darknet(sections)
    if weights is not None:
        with naming(op, weights):
            partial = checks.flag(op, "backbone", backbone) or classes is not None
            net._header, count = _checked_header(Path(weights), stored, partial)
    with naming(op, cfg):
        built(net, device or get_default_device())
    offset = len(net._header)
    for i, (stage, old) in enumerate(zip(net.layers[:count], stored.layers, strict=False)):
        if weights is not None and old.count and i not in fresh:
            if old.count != stage.count:
                raise ValueError(
                    f"{op}: {cfg}: layer {i} has weights for its own classes and size alone"
                )
            values = np.fromfile(weights, "<f4", old.count, offset=offset)
            if not np.isfinite(values).all():
                raise ValueError(f"{op}: {weights}: layer {i} has NaN or infinity")
            for t in stage.stored():
                own, values = np.split(values, [t.size()])
                turned = _is_turned(net._header, stage, t)
                t.copy_from_numpy(own.reshape(t.shape[::-1]).T if turned else own.reshape(t.shape))
        offset += 4 * old.count
    return net


def save(net: Darknet, weights: FilePath) -> None:
    """Writes a `.weights` file for `net.cfg`, with the header of the one that was loaded."""
    if not isinstance(net, Darknet):
        raise TypeError(f"darknet.save: needs what darknet.load returns, not {type(net).__name__}")
    with replacing(weights) as file:
        file.write(header := net._header or _NEW_HEADER)
        for stage in net.layers:
            for t in stage.stored():
                file.write((t.numpy().T if _is_turned(header, stage, t) else t.numpy()).tobytes())
