"""One file of annotations: VOC's XML, YOLO's text or COCO's JSON. Errors do not name the file."""

import json
import math
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from kancil._extras import require
from kancil.data._text import read_text

_MOST_MIB, _MOST_JSON_MIB, MOST_CLASSES, _FARTHEST = 16, 1024, 10_000, 1e9


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # left, top, right and bottom
    crowd: bool = False
    outline: int = 0  # the number of values of a YOLO polygon
    posed: bool = False  # whether those also read as a box with keypoints


class Noted(NamedTuple):
    """What a file says of one image."""

    name: str
    size: tuple[float, ...]  # the width and height that the corners refer to, or zeros
    boxes: list[Box]


def _number(value: Any, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= _FARTHEST:
        raise ValueError(f"{what} must be a number, not {str(value)[:40]!r}")
    return number


def _name(value: Any) -> str:
    if isinstance(value, bool) or not (isinstance(value, str | int) and str(value).strip()):
        raise ValueError(f"a class's name must be text, not {str(value)[:40]!r}")
    return unicodedata.normalize("NFC", str(value).strip())


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names) or not 0 < len(names) <= MOST_CLASSES:
        raise ValueError(f"must name 1 to {MOST_CLASSES:,} classes, each once")
    return names


def read_names(path: Path, distinct: bool = True) -> list[str]:
    """A name on each line, or the `names` of a YAML file."""
    text = read_text(path, _MOST_MIB)
    if path.suffix.lower() not in (".yaml", ".yml"):
        lines = [_name(line) for line in text.rstrip().split("\n")]
        return _distinct(lines) if distinct else lines
    yaml = require("yaml", "images")
    try:
        saved = yaml.load(text, yaml.BaseLoader)  # which makes nothing but strings
        names = saved["names"]
        names = (
            [names[str(i)] for i in range(len(names))]
            if isinstance(names, dict)
            else list.copy(names)
        )
    except (yaml.YAMLError, KeyError, TypeError, RecursionError):
        raise ValueError("must be YAML whose `names` are a list, or are numbered from 0") from None
    if distinct and saved.keys() & {"kpt_shape", "nkpt"}:
        raise ValueError("describes keypoints, and keypoints are not read: export the boxes alone")
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its `names` must be text")
    return _distinct([*map(_name, names)])


def read_voc(path: Path) -> Noted | None:
    try:
        root = ElementTree.fromstring(read_text(path, _MOST_MIB).lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"is not XML: {error}") from None
    if root.tag.lower() != "annotation":
        return None
    boxes = []
    for i, found in enumerate(root.findall("object"), 1):
        keys = "xmin", "ymin", "xmax", "ymax"
        corners = (_number(found.findtext(f"bndbox/{k}"), f"{k} of object {i}") for k in keys)
        boxes.append(Box(_name(found.findtext("name")), tuple(corners)))
    size = (
        _number((root.findtext(f"size/{k}") or "").strip() or 0, k) for k in ("width", "height")
    )
    return Noted(root.findtext("filename", "").strip(), tuple(size), boxes)


def _is_posed(values: list[float], each: int) -> bool:
    """Whether they read as a box and keypoints of `each` values, which mostly lie in it."""
    x, y, width, height, *rest = values
    if len(rest) % each or max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.55:
        return False
    shown = [point for point in zip(rest[::each], rest[1::each], strict=True) if any(point)]
    inside = sum(abs(a - x) <= 0.6 * width and abs(b - y) <= 0.6 * height for a, b in shown)
    return 2 * inside >= len(shown)


def have_keypoints(boxes: list[Box]) -> bool:
    """Whether nearly all the polygons read so, with one number of points for each class."""
    polygons = [box for box in boxes if box.outline]
    kinds = {(box.name, box.outline) for box in polygons}
    posed = sum(box.posed for box in polygons)
    return posed > 0.9 * len(polygons) and len(kinds) == len(dict(kinds))


def read_yolo(path: Path, names: list[str] | None) -> list[Box]:
    """The corners are fractions. A polygon gives the box around it."""
    boxes = []
    for i, line in enumerate(read_text(path, _MOST_MIB).split("\n"), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        label, *values = (_number(word, f"line {i}: each value") for word in words)
        if label % 1 or not 0 <= label < (len(names) if names else MOST_CLASSES):
            raise ValueError(f"line {i}: there is no class {words[0]}")
        if len(values) < 4 or len(values) % 2 or not all(-0.5 <= x <= 1.5 for x in values):
            raise ValueError(
                f"line {i}: must have a class, the centre's x and y, the width and the height, "
                "as fractions of the image"
            )
        name = names[int(label)] if names else str(int(label))
        if len(values) == 4:
            x, y, width, height = values
            boxes.append(Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)))
        else:
            xs, ys = values[::2], values[1::2]
            posed = _is_posed(values, 2) or _is_posed(values, 3)
            boxes.append(Box(name, (min(xs), min(ys), max(xs), max(ys)), False, len(values), posed))
    return boxes


def read_coco(path: Path) -> tuple[list[str], list[Noted]] | None:
    """Also the classes, in the order of their ids."""
    try:
        saved = json.loads(read_text(path, _MOST_JSON_MIB))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not (isinstance(saved, dict) and saved.keys() >= {"images", "annotations", "categories"}):
        return None
    try:
        names = dict(sorted((x["id"], _name(x["name"])) for x in saved["categories"]))
        boxes = defaultdict(list)
        for found in saved["annotations"]:
            if len(found["bbox"]) != 4 or not isinstance(found["bbox"], list):
                raise ValueError(f"a bbox must have 4 numbers, not {str(found['bbox'])[:60]}")
            x, y, width, height = (_number(n, "each of a bbox") for n in found["bbox"])
            corners, crowd = (x, y, x + width, y + height), found.get("iscrowd") in (1, "1")
            boxes[found["image_id"]].append(Box(names[found["category_id"]], corners, crowd))
        ids = {x["id"] for x in saved["images"]}
        if len(ids) < len(saved["images"]) or len(names) < len(saved["categories"]):
            raise ValueError("two images, or two categories, have one id")
        if boxes.keys() - ids:
            raise ValueError(f"no image has the id {next(iter(boxes.keys() - ids))!r}")
        images = [
            Noted(
                str(x["file_name"]),
                tuple(_number(x.get(key) or 0, key) for key in ("width", "height")),
                boxes[x["id"]],
            )
            for x in saved["images"]
        ]
    except KeyError as error:
        raise ValueError(f"lacks the key or the category {error}") from None
    except (TypeError, AttributeError):
        raise ValueError(
            "its images, annotations and categories must be lists of objects"
        ) from None
    return _distinct([*dict.fromkeys(names.values())]), images
