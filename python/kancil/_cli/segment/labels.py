"""What the values in masks mean."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli.segment.files import COLOUR, Image, keys_of
from kancil._engine import checks

IGNORED = 255  # in place of a class index
Array = NDArray[Any]


class Contents(NamedTuple):
    """Of one mask."""

    path: str
    counts: dict[int, int]
    palette: Array | None

    @classmethod
    def of(cls, path: str, mask: Image) -> "Contents":
        counts: Counter[int] = Counter()
        for part in np.array_split(flat := mask.values.ravel("K"), len(flat) // 2**22 + 1):
            counts.update(
                dict(zip(*(x.tolist() for x in np.unique(part, return_counts=True)), strict=True))
            )
            if len(counts) > 1 << 16:
                break  # it will be refused
        return cls(path, counts, mask.palette)

    def colours(self) -> dict[int, int]:
        """The key of each value's colour."""
        keys = None if self.palette is None else keys_of(self.palette.T)
        return {value: value if keys is None else int(keys[value]) for value in self.counts}


class Labels(NamedTuple):
    values: tuple[int, ...]  # for each class: a mask's value, or the key of its colour
    ignored: int | None
    background: bool  # whether the first class is that
    palette: tuple[int, ...] | None  # if the values are indices into one
    blurred: bool  # whether the masks are black and white, with shades at the edges

    @classmethod
    def fit(cls, masks: Sequence[Contents], names: Mapping[int, str]) -> "Labels":
        palette = _common_palette(masks)
        each = [_counts(mask, palette is None) for mask in masks]
        counts: Counter[int] = Counter()
        for found in each:
            counts.update(found)
        if blurred := not names and palette is None and _are_blurred(counts):
            dark = sum(n for value, n in counts.items() if value < 128)
            counts = Counter({0: dark, 255: counts.total() - dark})
        for mask, found in zip(masks, each, strict=True):
            if mask.path.lower().endswith((".jpg", ".jpeg")) and not blurred and len(found) > 2:
                raise ValueError(f"{mask.path}: JPEG has changed its labels: save masks as PNG")
            if stray := names and found.keys() - names.keys():
                raise ValueError(
                    f"{mask.path}: has the value {min(stray)}, which dataset.json lacks"
                )
        ignored = next((value for value, name in names.items() if name == "ignore"), None)
        if not names:
            _check_marks(masks, each)
            ignored = _void(counts)
        values = tuple(sorted((names or counts).keys() - {ignored}))
        if len(values) > IGNORED:
            worst = max(masks, key=lambda mask: len(mask.counts)).path
            raise ValueError(
                f"the masks, such as {worst}, have {len(values):,} values or colours, past the "
                f"limit of {IGNORED} classes: save one for each class, without smoothing"
            )
        if len(counts.keys() - {ignored}) < 2:
            raise ValueError(f"segmenting needs two classes, but the masks have only {[*counts]}")
        background = values[0] == 0 and counts[0] == max(counts[value] for value in values)
        return cls(values, ignored, background, palette, blurred)

    @classmethod
    def from_json(cls, saved: Any) -> "Labels":
        values = checks.integers("labels", "each value", saved["values"], 0, 2 * COLOUR)
        ignored, palette = saved["ignored"], saved["palette"]
        if not 2 <= len(set(values)) == len(values) <= IGNORED:
            raise ValueError(f"labels need 2 to {IGNORED} different values, not {values}")
        return cls(
            values,
            None if ignored is None else checks.integer("labels", "ignored", ignored, 0),
            bool(saved["background"]),
            palette and checks.integers("labels", "the palette", palette, 0, 255),
            bool(saved["blurred"]),
        )

    def names(self, given: Mapping[int, str]) -> list[str]:
        usual = [f"#{x - COLOUR:06x}" if x >= COLOUR else str(x) for x in self.values]
        names = [given.get(value, name) for value, name in zip(self.values, usual, strict=True)]
        return names if len(set(names)) == len(names) else usual

    def indices(self, path: str, mask: Image) -> Array:
        """Each place's class, or IGNORED."""
        keys = mask.values[0]
        if mask.palette is not None and self.palette is None:
            keys = keys_of(mask.palette.T)[keys]
        elif mask.palette is not None and self.palette is not None:
            keys = _in_palette(keys, mask.palette, np.reshape(self.palette, (-1, 3)), self.values)
        if self.blurred:
            if keys.max() == 1 or keys.max() > 255:
                raise ValueError(f"{path}: is not black and white, as the other masks are")
            return (keys >= 128).astype(np.uint8)  # type: ignore[no-any-return]
        table = np.full(max(int(keys.max()), self.ignored or 0, *self.values) + 1, -1, np.int16)
        table[list(self.values)] = range(len(self.values))
        table[[] if self.ignored is None else self.ignored] = IGNORED
        if (found := table[keys]).min() < 0:
            raise ValueError(
                f"{path}: has the value {keys[found < 0][0]}, which is no class of the run"
            )
        return found.astype(np.uint8)  # type: ignore[no-any-return]

    def keys(self, indices: Array) -> Array:
        high = max(self.values)
        dtype = np.int32 if high >= COLOUR else np.uint16 if high > 255 else np.uint8
        return np.array(self.values, dtype)[indices]


def _in_palette(indices: Array, own: Array, wanted: Array, values: Sequence[int]) -> Array:
    """By colour, if the mask has the classes' colours in another order."""
    colours, theirs = keys_of(own.T), keys_of(wanted.T)
    places = {theirs[value]: value for value in values if value < len(theirs)}
    used = np.unique(indices)
    if all(i < len(theirs) and colours[i] == theirs[i] for i in used):
        return indices
    if len(places) < len(values) or any(colours[i] not in places for i in used if i != IGNORED):
        return indices
    table = [places.get(colours[i], i) for i in range(IGNORED)]
    last = places.get(colours[IGNORED], IGNORED) if IGNORED in values else IGNORED
    return np.array([*table, last], np.uint8)[indices]


def _counts(mask: Contents, by_colour: bool) -> Counter[int]:
    counts: Counter[int] = Counter()
    for value, key in mask.colours().items():
        counts[key if by_colour else value] += mask.counts[value]
    return counts


def _common_palette(masks: Sequence[Contents]) -> tuple[int, ...] | None:
    """None if the colours count and not the indices, as when each file has a palette of its own."""
    pairs = {x for mask in masks if mask.palette is not None for x in mask.colours().items()}
    others = {value for mask in masks if mask.palette is None for value in mask.counts}
    if not pairs or len(dict(pairs)) < len(pairs) or max(others, default=0) >= COLOUR:
        return None
    if others and all(key < COLOUR for _, key in pairs):
        return None
    # An optimizer may have given one colour other indices in other files.
    shared = len({mask.palette.tobytes() for mask in masks if mask.palette is not None}) == 1
    if not shared and len({key for _, key in pairs}) < len(pairs):
        return None
    palette = np.zeros((max(pairs)[0] + 1, 3), np.uint8)
    for mask in masks:
        if mask.palette is not None:
            palette[list(mask.counts)] = mask.palette[list(mask.counts)]
    return tuple(palette.ravel().tolist())


def _are_blurred(counts: Counter[int]) -> bool:
    at_ends = sum(n for value, n in counts.items() if not 16 <= value < 240)
    shades = sum(192 <= value < 255 for value in counts)
    # Numbered cells, or classes in shades of grey, have no peak at white.
    peak = max((value for value in counts if value >= 128), key=counts.__getitem__, default=0)
    return max(counts) <= 255 and shades >= 4 and peak >= 253 and at_ends > 0.8 * counts.total()


def _check_marks(masks: Sequence[Contents], each: Sequence[Counter[int]]) -> None:
    """Black and white masks of 1, 8 and 16 bits would seem to have a class for each depth."""
    if all(len(found.keys() - {0}) <= 1 and found.keys() <= {0, 1, 255, 65535} for found in each):
        paths = {max(found): mask.path for mask, found in zip(masks, each, strict=True)}
        if len(marks := sorted(paths.keys() - {0})) > 1:
            a, b = marks[:2]
            raise ValueError(
                f"{paths[a]} marks with {a}, but {paths[b]} with {b}: save all masks alike"
            )


def _void(counts: Counter[int]) -> int | None:
    """255, beside classes that count up from 0, marks what was not labelled."""
    others = counts.keys() - {255}
    if 255 not in counts or len(others) < 2 or max(others) >= min(2 * len(others) + 30, 200):
        return None
    return 255
