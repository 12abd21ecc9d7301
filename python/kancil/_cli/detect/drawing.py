"""An image with its boxes, as a PNG file that says who made it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kancil._cli.text import printable
from kancil._extras import require
from kancil.data._decode import pillow
from kancil.inference._detect import Detections

_MARK = "Software", "kancil predict"
_GOLDEN_ANGLE = 137


def is_ours(path: Path) -> bool:
    try:
        with pillow().open(path, formats=["PNG"]) as image:
            return bool(image.info.get(_MARK[0]) == _MARK[1])
    except OSError:
        return False


def drawn(image: Any, found: Detections, classes: Sequence[str]) -> bytes:
    """It draws on `image`. The font has only ASCII, so other letters are spelled as escapes."""
    pen, size = require("PIL.ImageDraw", "images").Draw(image), max(max(image.size) // 50, 10)
    font = require("PIL.ImageFont", "images").load_default(size)
    for box, score, label in reversed([*zip(*found, strict=True)]):
        colour = f"hsl({label * _GOLDEN_ANGLE % 360}, 100%, 70%)"
        name = printable(classes[label]).encode("ascii", "backslashreplace").decode()
        corner, text = (box[0], max(box[1] - size - 2, 0)), f" {name} {score:.0%} "
        pen.rectangle(box.tolist(), outline=colour, width=size // 6)
        pen.rectangle([*corner, corner[0] + font.getlength(text), corner[1] + size + 2], colour)
        pen.text(corner, text, "black", font)
    out, notes = io.BytesIO(), require("PIL.PngImagePlugin", "images").PngInfo()
    notes.add_text(*_MARK)
    image.save(out, "PNG", pnginfo=notes, compress_level=1)
    return out.getvalue()
