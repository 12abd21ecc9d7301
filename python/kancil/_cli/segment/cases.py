"""Which files of a folder are images, which are their masks, and what dataset.json says."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kancil._cli.text import read_json
from kancil.data import _layout
from kancil.data._source import listed

NIFTI = (".nii", ".nii.gz")
_IMAGES = ("imagestr", "images", "image", "imgs", "img", "scans", "volumes", "jpegimages")
_MASKS = (
    *("labelstr", "masks", "mask", "labels", "label", "segmentations", "segmentationclass"),
    *("annotations", "ground_truth", "gt"),
)
_TRAIN, _HELD = ("train", "training"), ("val", "valid", "validation", "test", "testing")
_WORDS = "image|img|volume|scan|ct|sat|masks?|seg|segmentation|labels?|gt|annotation|anno|l"
_AFFIXES = re.compile(rf"^({_WORDS})[-_. ]|[-_. ]({_WORDS})$|(?<=\d)({_WORDS})$|^({_WORDS})(?=\d)")
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_DOUBLE_SUFFIX = re.compile(r"\.(nii\.gz|ome\.tiff?)$", re.IGNORECASE)


class Case(NamedTuple):
    name: str
    images: tuple[str, ...]  # several, if each holds a channel
    mask: str = ""


class Notes(NamedTuple):
    """Those of nnU-Net's or the Decathlon's dataset.json."""

    labels: dict[int, str]
    channels: list[str]


def stem(path: str) -> str:
    return (
        _DOUBLE_SUFFIX.sub("", path) if _DOUBLE_SUFFIX.search(path) else os.path.splitext(path)[0]
    )


def files_in(folder: Path) -> list[str]:
    found = _layout.files_below(folder, frozenset())
    return [x.path for x in found if x.name.lower().endswith(_layout.SUFFIXES + NIFTI)]


def _inner(folder: Path | None, names: Sequence[str]) -> Path | None:
    entries = _layout.entries_of(folder) if folder and folder.is_dir() else []
    folders = {entry.name.lower(): Path(entry) for entry in entries if entry.is_dir()}
    return next((folders[x] for x in names if x in folders and files_in(folders[x])), None)


def _pairs(root: Path) -> list[tuple[Path, Path]]:
    """The folders of images and masks for training, and then those that are held out, if any."""

    def within(folder: Path | None) -> Any:
        return _inner(folder, _IMAGES), _inner(folder, _MASKS)

    images, masks = within(root)
    by_kind = [(_inner(images, [part]), _inner(masks, [part])) for part in _TRAIN + _HELD]
    by_part = [within(_inner(root, [part])) for part in _TRAIN + _HELD]
    for parts in by_kind, by_part:
        train, held = (list(filter(all, x)) for x in (parts[: len(_TRAIN)], parts[len(_TRAIN) :]))
        if train:
            return [train[0], *held[:1]]  # type: ignore[list-item]
    return [(images, masks)] if images and masks else []


def has_masks(root: Path) -> bool:
    return bool(_pairs(root))


def read_cases(root: Path) -> list[list[Case]]:
    """Those for training, and then the held-out ones, if the data have such a part."""
    root.stat()
    if not (pairs := _pairs(root)):
        raise ValueError(f"{root}: needs a folder images, and beside it masks or labels")
    return [_paired(*pair) for pair in pairs]


def _by_name(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in files_in(folder):
        name = _layout.name_as_text(stem(os.path.relpath(path, folder)))
        if found.setdefault(name, path) != path:
            raise ValueError(f"{found[name]} and {path} have one stem: remove or rename one")
    return found


def by_channels(named: Iterable[tuple[str, str]]) -> list[Case]:
    """Joins the files of each case whose names end as nnU-Net's do, in _0000, _0001 and so on."""
    groups = defaultdict(list)
    for name, path in sorted(named):
        groups[found[1] if (found := _CHANNEL.fullmatch(name)) else name].append((name, path))
    for case, members in groups.items():
        if [name for name, _ in members] not in (
            [case],
            [f"{case}_{i:04}" for i in range(len(members))],
        ):
            raise ValueError(f"{members[-1][1]}: the channels of {case} must count up from _0000")
    return [Case(name, tuple(path for _, path in members)) for name, members in groups.items()]


def _forms(name: str) -> list[str]:
    """It whole, without one affix, and without both."""
    folder, _, last = name.lower().rpartition("/")
    cuts = [last[: x.start()] + last[x.end() :] for x in _AFFIXES.finditer(last)]
    return [f"{folder}/{x}" for x in (last, *cuts, _AFFIXES.sub("", last))]


def _paired(image_folder: Path, mask_folder: Path) -> list[Case]:
    images, masks = _by_name(image_folder), _by_name(mask_folder)
    loose = defaultdict(set)
    for name in masks.keys() - images.keys():
        for form in _forms(name):
            loose[form].add(name)

    def masks_of(name: str) -> list[str]:
        found = (sorted(loose[form]) for form in _forms(name))
        return [name] if name in masks else next(filter(None, found), [])

    firsts = [name[:-5] for name in images if name.endswith("_0000") and not masks_of(name)]
    if any(map(masks_of, firsts)):
        cases = by_channels(images.items())
    else:
        cases = [Case(name, (path,)) for name, path in images.items()]
    if missing := [case.images[0] for case in cases if not masks_of(case.name)]:
        hint = ". If these folders are classes, give --task classify" * (len(missing) == len(cases))
        raise ValueError(f"{mask_folder} has no mask for {listed(missing)}{hint}")
    owners: dict[str, Case] = {}
    for case in cases:
        first, *others = masks_of(case.name)
        if others:
            raise ValueError(
                f"{case.images[0]}: its mask may be {masks[first]} or {masks[others[0]]}"
            )
        if owners.setdefault(first, case) is not case:
            raise ValueError(
                f"{masks[first]}: may be for {owners[first].images[0]} or {case.images[0]}"
            )
    if spare := [path for name, path in masks.items() if name not in owners]:
        warnings.warn(f"left out, as masks without an image: {listed(spare)}", stacklevel=1)
    return sorted(case._replace(mask=masks[name]) for name, case in owners.items())


def read_notes(root: Path) -> Notes:
    path = root / "dataset.json"
    return read_json(path, _notes) if path.is_file() else Notes({}, [])


def _notes(saved: Any) -> Notes:
    try:
        labels = saved.get("labels") or {}
        if any(isinstance(value, list) and len(value) > 1 for value in labels.values()):
            # Regions, which overlap. The masks' own values are learned.
            values = (x for v in labels.values() for x in (v if isinstance(v, list) else [v]))
            ignored = {int(labels["ignore"]): "ignore"} if "ignore" in labels else {}
            labels = {int(x): str(x) for x in (0, *values)} | ignored
        elif all(str(key).isdigit() and isinstance(name, str) for key, name in labels.items()):
            labels = {int(key): name for key, name in labels.items()}
        else:
            labels = {int(x[0] if isinstance(x, list) else x): name for name, x in labels.items()}
        channels = saved.get("channel_names") or saved.get("modality") or {}
        return Notes(labels, [str(channels[key]) for key in sorted(channels, key=int)])
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"is not a dataset.json as nnU-Net's: {error}") from None
