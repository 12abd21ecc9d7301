"""Which cases are held out. Paths are all that tells which are of one patient."""

import os
import re
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kancil._cli.segment.survey import Surveyed
from kancil.data._source import listed

_SLICE = re.compile(r"(.+?)[-_. ](slice|frame|z)[-_. ]?\d+([-_. ].*)?", re.IGNORECASE)
_LEAST_OUTER = 5  # fewer may be sites, and to hold one out would cost too many cases


class _Names(NamedTuple):
    """Of each case. Without a subfolder, its scan stands for that."""

    outer: Sequence[str]  # the first subfolder that not all cases share
    folders: Sequence[str]
    scans: Sequence[str]  # a slice's name up to its number, and any other's whole
    files: Sequence[str]

    @classmethod
    def of(cls, cases: Sequence[Surveyed]) -> "_Names":
        paths, rows = [x.case.name.split("/") for x in cases], []
        shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
        for *folders, file in paths:
            scan = found[1] if (found := _SLICE.fullmatch(file)) else file
            folders = folders[shared:] or [scan]
            rows.append((folders[0], "/".join(folders), scan, file))
        return cls(*zip(*rows, strict=True))

    def groupings(self) -> list[Sequence[str]]:
        """What the slices of one patient may share, widest first."""
        outer, folders, scans, files = (len({*names}) for names in self)
        spread = len({*zip(self.folders, self.scans, strict=True)}) > scans > folders
        if spread and files == len(self.files):  # the subfolders only sort the scans' slices
            return [self.scans]
        return [self.outer] * (outer >= _LEAST_OUTER) + [self.folders, self.scans]

    def on_both_sides(self, held: Sequence[bool]) -> list[str]:
        """Those that may be patients. Names fewer than the subfolders are taken for modalities."""
        inner = [folder.rpartition("/")[2] for folder in self.folders]
        scans = [scan * (scan != file) for scan, file in zip(self.scans, self.files, strict=True)]
        for names in scans, inner, self.outer:
            sides = {*zip(names, held, strict=True)}
            both = sorted(x for x, side in sides if x and side and (x, False) in sides)
            if both and len({*names}) >= len({*self.outer}):
                return both
        return []


def checksum(parts: Sequence[Sequence[Surveyed]]) -> int:
    facts = [[(x.shape, x.spacing, x.digests) for x in part] for part in parts]
    return zlib.crc32(repr((facts, _groups(parts[0])[0])).encode())


def _groups(cases: Sequence[Surveyed]) -> tuple[list[int], bool]:
    """A number for each case, which its copies share, and whether they split a scan."""
    whole = [x.case.name for x in cases]
    for grouping in *_Names.of(cases).groupings(), whole:
        firsts: dict[int, str] = {}
        names = [firsts.setdefault(x.digests[0], y) for x, y in zip(cases, grouping, strict=True)]
        if len(numbers := {name: i for i, name in enumerate(sorted(set(names)))}) > 1:
            break
    return [numbers[name] for name in names], grouping is whole and len(numbers) > 1


def split(parts: Sequence[list[Surveyed]], share: float) -> tuple[list[Surveyed], list[Surveyed]]:
    """The training and held-out cases. Copies, and the slices of one scan, stay on one side."""
    train, held = parts[0], parts[1] if parts[1:] else []
    if not held:
        groups, sliced = _groups(train)
        count = max(groups) + 1
        # Unlike Generator's, RandomState's numbers stay the same from one NumPy to the next.
        order = np.random.RandomState(0).permutation(count)
        chosen = set(order[: min(max(round(share * count), 1), count - 1)].tolist())
        if sliced:
            warnings.warn("all cases are slices of one scan, so the scores flatter", stacklevel=1)
        elif any("/" in x.case.name for x in train) and (
            both := _Names.of(train).on_both_sides([group in chosen for group in groups])
        ):
            warnings.warn(
                f"both training and held-out cases are of {listed(both, 3)}: if those are "
                "patients, the scores flatter, so give each one subfolder, or give a part val",
                stacklevel=1,
            )
        held = [x for x, group in zip(train, groups, strict=True) if group in chosen]
        return [x for x, group in zip(train, groups, strict=True) if group not in chosen], held
    return train, unseen(held, [x.digests[0] for x in train])


def unseen(cases: Sequence[Surveyed], trained_on: Any) -> list[Surveyed]:
    known = set(trained_on)
    if copies := [x.case.name for x in cases if x.digests[0] in known]:
        warnings.warn(f"left out of the score, as training images: {listed(copies)}", stacklevel=1)
    return [x for x in cases if x.digests[0] not in known]
