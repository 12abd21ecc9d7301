"""Reading the tensors that a model keeps in other files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo


def _folders(model: Path) -> list[Path]:
    """Where its data may lie: beside it, or beside what it links to."""
    folders = [model.parent, model.resolve().parent]
    if model.is_symlink():
        # A Hugging Face cache links to a repository's blobs, and those to the ones that all share.
        blobs = (model.parent / model.readlink()).parent.resolve()
        folders += [blobs, blobs.parent.parent / "blobs"] * (blobs.name == "blobs")
    return [folder.resolve() for folder in folders]


def fill_in(tensors: Iterable[TensorProto], model: Path) -> None:
    """A model must not make its reader open just any file."""
    folders = _folders(model)
    for t in tensors:
        if t.data_location != TensorProto.EXTERNAL:
            continue
        info = ExternalDataInfo(t)
        path = Path(os.path.realpath(model.parent / info.location))
        if os.path.isabs(info.location) or not any(map(path.is_relative_to, folders)):
            raise ValueError(f"{info.location!r} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"there is no file {info.location!r} beside it")
        start, size = info.offset or 0, path.stat().st_size
        if (end := start + (info.length or 0)) > size:
            raise ValueError(
                f"{t.name!r} ends at {end}, which exceeds the size of {info.location!r}"
            )
        with path.open("rb") as file:
            file.seek(start)
            t.raw_data = file.read(info.length)
        t.data_location = TensorProto.DEFAULT
        del t.external_data[:]
