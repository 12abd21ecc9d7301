"""An .npy file, read a few images at a time.

Reading through a memory map would kill the process once the file has been cut short.
"""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._engine.dispatch import MEMORY
from kancil.data._dataset import ArrayDataset, Indices


class NpyFile:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path.name} is not a regular file")
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_state = self._state()
        self.mapped: np.memmap[Any, Any] = np.lib.format.open_memmap(path, mode="r")
        self.shape: tuple[int, ...] = self.mapped.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return NpyFile, (self._path,)  # a descriptor means nothing to another process

    def whole(self) -> NDArray[Any]:
        if self.mapped.nbytes > MEMORY:
            raise ValueError(
                f"{self._path.name} has to be read whole, and is past this machine's memory: "
                "save images in C order, by numpy.ascontiguousarray"
            )
        array: NDArray[Any] = np.empty_like(self.mapped, subok=False)
        self._fill(array.ravel("K").view(np.uint8), 0)
        self._check_unchanged()
        return array

    def rows(self, indices: Indices) -> NDArray[Any]:
        """Of a file in C order."""
        array = np.empty((len(indices), *self.shape[1:]), self.mapped.dtype)
        content, size = array.ravel().view(np.uint8), math.prod(self.shape[1:]) * array.itemsize
        starts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist()]
        for start, end in zip(starts, [*starts[1:], len(indices)], strict=True):
            self._fill(content[start * size : end * size], int(indices[start]) * size)
        self._check_unchanged()
        return array

    def _fill(self, content: NDArray[np.uint8], position: int) -> None:
        position += self.mapped.offset
        while len(content):
            if not (count := os.preadv(self._descriptor, [content.data], position)):
                raise self._changed()
            content, position = content[count:], position + count

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._state() != self._first_state:
            raise self._changed()

    def _changed(self) -> ValueError:
        return ValueError(f"{self._path}: has changed while it was in use")


class NpyDataset(ArrayDataset):
    """`arranged` makes (N, C, H, W) of the file's rows."""

    def __init__(
        self,
        file: NpyFile,
        arranged: Callable[[NDArray[Any]], NDArray[Any]],
        labels: NDArray[Any],
        classes: Sequence[str] | None,
    ) -> None:
        # In Fortran's order, each image is spread over the whole file.
        array = file.mapped if file.mapped.flags.c_contiguous else file.whole()
        super().__init__(arranged(array), labels, classes)
        self._file, self._arranged = file, arranged

    def _take(self, indices: Indices) -> NDArray[Any]:
        return self._arranged(self._file.rows(indices)) if self._mapped else super()._take(indices)
