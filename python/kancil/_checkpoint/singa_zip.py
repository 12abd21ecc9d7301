"""SINGA's zip. Kancil's additions are where SINGA does not look: a comment and more members."""

from __future__ import annotations

import io
import json
import math
import tokenize
import zlib
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from kancil._checkpoint import format
from kancil._checkpoint.format import AUX, OPTIMIZER, RANDOM, TEXT, Arrays
from kancil._engine.ir import float32, int32

TENSORS, ATTRIBUTES = "tensor_dict.npz", "states_attr.json"
_OURS = {"training.npz": (OPTIMIZER, RANDOM), "text.npz": (TEXT,)}  # and the names that each holds
MODEL_STATE, AUX_STATE = 0, 1

_COMMENT = f"{format.VERSION_KEY}="
_ANY_FILE_MIB = 256  # what a file may unpack to, however small it is
_MOST_GROWTH = 100
_ATTRIBUTES_MIB = 16


class _Zip(ZipFile):
    """Left unfinished if its block fails: to finish would raise an error in place of Ctrl-C."""

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()

    # Does nothing, and in C: Ctrl-C would be lost in a finalizer written in Python.
    __del__ = tuple  # type: ignore[assignment]


def write(file: BinaryIO, arrays: Arrays) -> None:
    states, aux = format.model_section(arrays), format.section(arrays, AUX)
    attributes = {
        name: {
            "state_type": AUX_STATE if name in aux else MODEL_STATE,
            "shape": array.shape,
            "dtype": int32 if array.dtype == np.int32 else float32,
        }
        for name, array in (states | aux).items()
    }
    # Weights hardly shrink, so level 0 keeps SINGA's method without spending the time.
    with _Zip(file, "w", ZIP_DEFLATED, compresslevel=0) as archive:
        archive.comment = f"{_COMMENT}{format.VERSION}".encode()
        _write_npz(archive, TENSORS, states | aux)
        with archive.open(ATTRIBUTES, "w") as member:
            member.write(json.dumps(attributes).encode())
        for member_name, prefixes in _OURS.items():
            if part := {name: a for name, a in arrays.items() if name.startswith(prefixes)}:
                _write_npz(archive, member_name, part)


def _write_npz(archive: ZipFile, name: str, arrays: Arrays) -> None:
    # np.savez takes names as keywords, and so cannot store one called "file".
    with archive.open(name, "w", force_zip64=True) as member, _Zip(member, "w") as npz:
        for key, array in arrays.items():
            with npz.open(f"{key}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, array, allow_pickle=False)


def read(file: BinaryIO, size: int) -> Arrays:
    limit = max(_ANY_FILE_MIB << 20, _MOST_GROWTH * size)
    try:
        with _Zip(file) as archive:
            # zipfile accepts a comment that is cut short, and ours holds the version.
            file.seek(-len(archive.comment) - 2, io.SEEK_END)
            if int.from_bytes(file.read(2), "little") != len(archive.comment):
                raise BadZipFile("the zip does not end where it should")
            return _read_archive(archive, limit)
    except (BadZipFile, EOFError, zlib.error, NotImplementedError, OverflowError, OSError) as error:
        raise ValueError(f"truncated or damaged: {str(error) or 'it ends early'}") from None


def _read_archive(archive: ZipFile, limit: int) -> Arrays:
    comment = archive.comment.decode("latin-1")
    if comment.startswith(_COMMENT):
        format.check_version(comment.removeprefix(_COMMENT))
    members = {member.filename: member for member in archive.infolist()}
    if any(name.endswith(".pkl") for name in members):
        raise ValueError(format.PICKLED)
    if not {TENSORS, ATTRIBUTES} <= members.keys():
        # Without its end, a checkpoint looks like the archive that is nested in it.
        raise ValueError(
            f"truncated, or not a checkpoint: a checkpoint's zip has {TENSORS} and {ATTRIBUTES} "
            f"at its root, but this has {list(members)[:3]}"
        )
    _check_size(archive, limit)
    kinds = _state_types(archive, members[ATTRIBUTES])
    tensors = _read_npz(archive, members[TENSORS], limit)
    if odd := sorted(kinds.keys() ^ tensors.keys()):
        raise ValueError(f"damaged: only one of {TENSORS} and {ATTRIBUTES} has {odd[:3]}")
    arrays = {AUX * (kinds[name] == AUX_STATE) + name: array for name, array in tensors.items()}
    for name in _OURS.keys() & members.keys():
        arrays |= _read_npz(archive, members[name], limit)
    return arrays


def _check_size(archive: ZipFile, limit: int) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > limit:
        raise ValueError(
            f"unpacks to {size:,} bytes, past the limit of {_ANY_FILE_MIB} MiB or "
            f"{_MOST_GROWTH} times the file's size, whichever is more"
        )
    format.check_fits_memory(size)


def _unpack(archive: ZipFile, member: ZipInfo) -> bytes:
    # zipfile bounds the output of these methods alone, and only when it is given a count.
    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1:
        raise ValueError(f"{member.filename} is encrypted, or is neither stored nor deflated")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _state_types(archive: ZipFile, member: ZipInfo) -> dict[str, int]:
    if member.file_size > _ATTRIBUTES_MIB << 20:
        raise ValueError(
            f"{ATTRIBUTES} has {member.file_size:,} bytes, past the limit of {_ATTRIBUTES_MIB} MiB"
        )
    text = _unpack(archive, member)
    try:
        kinds = {name: entry["state_type"] for name, entry in json.loads(text).items()}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"damaged: {ATTRIBUTES} is not JSON: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"damaged: {ATTRIBUTES} must give each name a state_type") from None
    for name, kind in kinds.items():
        if kind not in (MODEL_STATE, AUX_STATE):
            raise ValueError(f"damaged: the state_type of {name} is {kind!r}, not 0 or 1")
    return kinds


def _read_npz(archive: ZipFile, member: ZipInfo, limit: int) -> Arrays:
    with _Zip(io.BytesIO(_unpack(archive, member))) as npz:
        _check_size(npz, limit)
        return {
            entry.filename.removesuffix(".npy"): _parse_npy(entry.filename, _unpack(npz, entry))
            for entry in npz.infolist()
        }


def _parse_npy(name: str, data: bytes) -> NDArray[np.generic]:
    """Unlike np.load, this takes no memory on the word of a header."""
    stream = io.BytesIO(data)
    try:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise ValueError(f"damaged: {name} is not a NumPy array") from None
    if dtype.hasobject:
        raise ValueError(f"{name} {format.PICKLED}")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {dtype}, which is not a real number's")
    values = memoryview(data)[stream.tell() :]
    if len(values) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"damaged: {name} has {len(values):,} bytes for {dtype} of shape {shape}")
    return np.frombuffer(values, dtype).reshape(shape, order="F" if fortran else "C")
