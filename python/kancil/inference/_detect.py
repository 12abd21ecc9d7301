"""From an image to its boxes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil.autograd._boxes import corners_of, suppressed
from kancil.darknet import Darknet
from kancil.data._decode import decode, pillow
from kancil.inference._load import Loaded
from kancil.inference._mode import evaluating
from kancil.tensor import from_numpy

_MOST_CANDIDATES, _GREY = 10_000, (128, 128, 128)
Array = NDArray[Any]


class Detections(NamedTuple):
    """What `detect` returns, best first. A box is left, top, right and bottom, in pixels."""

    boxes: Array
    scores: Array
    classes: Array


def picture(image: Any) -> Any:
    """Pillow's, upright and in RGB, from a path or an array."""
    if isinstance(image, str | os.PathLike):
        values = decode(image).values()
        values = values if values.dtype == np.uint8 else values.clip(0, 255).round().astype("u1")
    elif isinstance(image, pillow().Image):  # whose array lacks its palette and orientation
        raise TypeError("detect: the image must be a path or an array, not a Pillow image")
    else:
        given = np.asarray(image)
        values = given[..., None] if given.ndim == 2 else given
        if values.ndim == 3 and values.shape[2] not in (1, 3):
            values = values.transpose(1, 2, 0)
        if values.dtype != np.uint8 or values.shape[2:] not in ((1,), (3,)) or not values.size:
            raise ValueError(
                "detect: the image must be a path, or uint8 with 1 or 3 channels first or last, "
                f"not {given.dtype} of shape {given.shape}"
            )
    return pillow().fromarray(values if values.shape[2] == 3 else values[..., 0]).convert("RGB")


def frame(size: Sequence[int], shape: Shape, letterbox: bool) -> Array:
    """Where an image of this width and height lies in the input: its corner, and its sides."""
    sides = room = np.array(shape[:0:-1])
    if letterbox:
        sides = np.maximum(np.round(np.multiply(size, (room / size).min())).astype(int), 1)
    return np.array([(room - sides) // 2, sides])


def placed(image: Any, place: Array, shape: Shape) -> Array:
    """The input, from 0 to 1, with the image at that place and grey around it."""
    if shape[0] not in (1, 3):
        raise ValueError(f"an image has 1 or 3 channels, but the network takes {shape[0]}")
    canvas = pillow().new("RGB", shape[:0:-1], _GREY)
    canvas.paste(image.resize(place[1].tolist(), pillow().Resampling.BILINEAR), place[0].tolist())
    values = np.atleast_3d(canvas.convert("L") if shape[0] == 1 else canvas)
    return np.asarray(np.divide(values.transpose(2, 0, 1), 255, dtype=np.float32, order="C"))


def chosen(rows: Array, threshold: float, iou: float, most: int | None = None) -> Detections:
    """From one image's (boxes, 5 + classes). The corners are fractions of the input."""
    if np.isnan(rows[:, :5]).any():
        raise ValueError("detect: the network gives NaN")
    table = rows[:, 4:5] * rows[:, 5:]
    places, classes = np.nonzero(table > threshold)
    best = np.argsort(-table[places, classes], kind="stable")[:_MOST_CANDIDATES]
    own, classes, scores = rows[places[best]], classes[best], table[places, classes][best]
    boxes = corners_of(own)
    kept = suppressed(boxes, scores, iou, classes, most)
    return Detections(boxes[kept], scores[kept], classes[kept].astype(np.int32))


def found_in(
    net: Any, images: Sequence[Any], shape: Shape, letterbox: bool, *how: Any
) -> list[Detections]:
    """Of Pillow's images. `how` is what `chosen` takes."""
    places = [frame(image.size, shape, letterbox) for image in images]
    batch = np.stack([placed(*pair, shape) for pair in zip(images, places, strict=True)])
    with evaluating(net):
        device = next((t.device for t in net._held_tensors().values()), None)
        rows = np.concatenate([y.numpy() for y in net(from_numpy(batch, device))], 1)
    results = []
    for image, (corner, sides), own in zip(images, places, rows, strict=True):
        found = chosen(own, *how)
        shares = (found.boxes.reshape(-1, 2, 2) * shape[:0:-1] - corner) / sides
        boxes = (shares.clip(0, 1) * image.size).reshape(-1, 4).astype(np.float32)
        results.append(found._replace(boxes=boxes))
    return results


def detect(net: Any, image: Any, *, threshold: float = 0.25, iou: float = 0.45) -> Detections:
    """The boxes whose objectness times a class's probability passes `threshold`, after `nms`.

    `net` is a detector from `darknet.load`, or from `load` for a run or a converted file. `image`
    is a path, or a uint8 array of RGB or grey. A photo is turned upright, and so are its boxes.
    """
    threshold = checks.real("detect", "threshold", threshold, 0, 1)
    iou = checks.real("detect", "iou", iou, 0, 1)
    notes = json.loads(net.metadata.get("preprocessing", "{}")) if isinstance(net, Loaded) else {}
    if "letterbox" in notes:
        net, shape, letterbox = net.net, tuple(notes["shape"]), notes["letterbox"]
    elif isinstance(net, Darknet) and net._heads():
        shape, letterbox = net.shape, net.letterbox
    else:
        raise TypeError(f"detect: needs a YOLO detector, and this {type(net).__name__} is none")
    return found_in(net, [picture(image)], shape, letterbox, threshold, iou)[0]
