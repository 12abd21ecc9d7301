"""A picture of some held-out cases, with their true and their given labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli.pictures import legible, new_figure, png
from kancil._cli.segment.files import Image
from kancil._cli.segment.labels import IGNORED
from kancil._cli.segment.plan import Plan
from kancil._extras import require

_MOST_SIDE, _MOST_NAMED, _OPACITY = 768, 24, 0.45

Array = NDArray[Any]


class Slice(NamedTuple):
    title: str
    shades: Array  # (height, width, 3), from 0 to 1
    true: Array
    given: Array
    aspect: float

    @classmethod
    def of(cls, title: str, image: Image, true: Array, given: Array, plan: Plan) -> "Slice":
        """Of a volume, the plane with the most foreground, across its coarsest axis."""
        values, steps = image.values, list(image.spacing or (1.0,) * true.ndim)
        if true.ndim == 3:
            axis = int(np.argmax(steps if min(true.shape) > 1 else np.equal(true.shape, 1)))
            marked = (true >= plan.labels.background) & (true != IGNORED)
            at = int(marked.sum(tuple({0, 1, 2} - {axis})).argmax())
            values, true, given = (
                values.take(at, axis + 1),
                true.take(at, axis),
                given.take(at, axis),
            )
            del steps[axis]
        step = (max(true.shape) - 1) // _MOST_SIDE + 1
        step = -step if image.nifti else step  # as radiologists look at it
        values, true, given = (x[..., ::step, ::step].copy() for x in (values, true, given))
        values = (values if len(values) == 3 and not image.nifti else values[[0, 0, 0]]).astype(
            float
        )
        low, high = (-200, 300) if plan.windows[0] else np.percentile(values, (0.5, 99.5))
        shades = ((values - low) / ((high - low) or 1)).clip(0, 1).transpose(1, 2, 0)
        return cls(title, shades, true, given, steps[0] / steps[1])


def overlays(
    slices: Sequence[Slice], classes: Sequence[str], background: bool, caption: str
) -> bytes:
    height, width = slices[0].true.shape
    tall = min(max(3.4 * height * slices[0].aspect / width, 1.5), 5)
    with new_figure(12, len(slices) * (tall + 0.3) + 0.4) as figure:
        listed = require("matplotlib", "plot").colormaps["tab20"].colors
        colours = np.resize([*listed[::2], *listed[1::2]], (256, 3))
        names = legible([*classes, *(x.title for x in slices)])
        rows = figure.subplots(len(slices), 3, squeeze=False)
        for row, part, title in zip(rows, slices, names[len(classes) :], strict=True):
            layers = np.full_like(part.true, IGNORED), part.true, part.given
            for axes, heading, labels in zip(
                row, (title, "true", "predicted"), layers, strict=True
            ):
                cover = _OPACITY * ((labels >= background) & (labels != IGNORED))[..., None]
                mixed = part.shades * (1 - cover) + colours[labels] * cover
                axes.imshow(mixed, aspect=part.aspect, interpolation="nearest")
                axes.set_title(heading, size=10)
                axes.set_axis_off()
        counts: Any = sum(
            np.bincount(y.ravel(), minlength=256) for x in slices for y in (x.true, x.given)
        )
        shown = [
            i
            for i in np.argsort(-counts, kind="stable")
            if counts[i] and background <= i < len(classes)
        ]
        swatch, shown = require("matplotlib.patches", "plot").Patch, sorted(shown[:_MOST_NAMED])
        handles = [swatch(color=colours[i]) for i in shown]
        figure.legend(handles, [f" {names[i]}" for i in shown], loc="outside right upper")
        figure.suptitle(caption)
        return png(figure)
