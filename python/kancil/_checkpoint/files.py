"""Named arrays to and from a path, in either container."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from kancil._checkpoint import format, safetensors_file, singa_zip
from kancil._checkpoint.atomic import replacing
from kancil._checkpoint.format import Arrays

FilePath = str | os.PathLike[str]


def write(path: FilePath, arrays: Arrays) -> None:
    safetensors = os.fspath(path).lower().endswith(safetensors_file.SUFFIX)
    with replacing(path) as file:
        (safetensors_file if safetensors else singa_zip).write(file, arrays)


def read(path: FilePath) -> Arrays:
    """The contents tell the container, so a file may be renamed."""
    status = os.stat(os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("is a folder or a device, not a file")
    with open(path, "rb") as file:
        start = file.read(32)
        file.seek(0)
        # First, since safetensors starts with a length, which may look like any signature.
        if start[8:9] == b"{":
            return safetensors_file.read(file, status.st_size)
        if start.startswith(b"PK"):
            return singa_zip.read(file, status.st_size)
    if len(start) <= 8:
        raise ValueError(f"truncated: it has {len(start)} bytes")
    if start.startswith(b"\x80"):
        raise ValueError(format.PICKLED)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("is a Git LFS pointer, not the file itself: run git lfs pull")
    raise ValueError(f"is neither a zip nor safetensors: it starts with {start[:16]!r}")


@contextmanager
def naming(op: str, path: FilePath) -> Iterator[None]:
    """Says which call and which file a ValueError is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{op}: {path}: {error}") from None
