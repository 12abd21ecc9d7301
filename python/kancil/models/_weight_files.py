"""Finding and reading weights, and the config.json beside them, on the disk or the Hub."""

from __future__ import annotations

import errno
import json
import os
import re
from pathlib import Path
from typing import Any

from kancil._checkpoint import files
from kancil._checkpoint.format import PICKLED, Arrays
from kancil._checkpoint.safetensors_file import SUFFIX
from kancil._extras import require

Source = str | os.PathLike[str]

_USUAL_FILE, _INDEX, _CONFIG = "model.safetensors", ".safetensors.index.json", "config.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_JSON_MIB = 16


def read_weights(source: Source) -> Arrays:
    arrays: Arrays = {}
    paths = _on_hub(str(source)) if _is_hub_id(source) else _on_disk(Path(source))
    for path in paths:
        try:
            part = files.read(path)
        except ValueError as error:
            raise ValueError(f"{path.name}: " * (len(paths) > 1) + str(error)) from None
        if twice := part.keys() & arrays.keys():
            raise ValueError(f"has {min(twice)} in two shards")
        arrays |= part
    return arrays


def read_config(source: Source) -> dict[str, Any]:
    """Empty if there is none. A file's is its folder's, if the folder stands for that file."""
    if _is_hub_id(source):
        path = _fetched(str(source), _CONFIG)
        return _read_json(path) if path else {}
    given = Path(source)
    folder = given if given.is_dir() else given.parent
    if not os.path.lexists(folder / _CONFIG):
        return {}
    if given != folder and _set_of(given) != _USUAL_FILE and _sets(folder) != [_set_of(given)]:
        return {}
    return _read_json(folder / _CONFIG)


def _is_hub_id(source: Source) -> bool:
    path = Path(source)
    is_file = path.exists() or path.suffix.lower() in (SUFFIX, ".zip", ".json", *_PICKLE_SUFFIXES)
    if is_file or not isinstance(source, str):
        return False
    if not _HUB_ID.fullmatch(source):
        problem = "No such file or folder, nor a Hugging Face id like timm/resnet18.a1_in1k"
        raise FileNotFoundError(errno.ENOENT, problem, source)
    return True


def _on_hub(source: str) -> list[Path]:
    require("safetensors", "pretrained")
    if path := _fetched(source, _USUAL_FILE):
        return [path]
    index = _fetched(source, "model" + _INDEX)
    names = _indexed(index) if index else [_USUAL_FILE]
    paths = [path for name in names if (path := _fetched(source, name))]
    if len(paths) < len(names):
        raise _not_fetched(source, "weights", "it has none in safetensors, or cannot be reached")
    return paths


def _fetched(source: str, name: str) -> Path | None:
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(source, name))
    except require("huggingface_hub.utils", "pretrained").EntryNotFoundError:
        return None
    except Exception as error:  # those of its HTTP client too, which have no common base
        raise _not_fetched(source, name, " ".join(str(error).split())) from error


def _not_fetched(source: str, what: str, why: str) -> OSError:
    return OSError(
        f"load_pretrained: {source} is no file or folder, and its {what} could not be fetched "
        f"from the Hugging Face Hub: {why}"
    )


def _on_disk(path: Path) -> list[Path]:
    """Any shard stands for all of its set."""
    if path.is_dir():
        path = _in_folder(path)
    if path.name.endswith(_INDEX):
        return [path.with_name(name) for name in _indexed(path)]
    if not (shard := _SHARD.fullmatch(path.name)):
        return [path]
    found = [p for p in _visible(path.parent) if _SHARD.fullmatch(p.name)]
    found = [p for p in found if _set_of(p) == _set_of(path) and p.stem.endswith(f"-{shard[2]}")]
    if len(found) != int(shard[2]):
        raise ValueError(f"has {len(found)} of its {int(shard[2])} shards")
    return found


def _in_folder(folder: Path) -> Path:
    sets = _sets(folder)
    if len(sets) > 1 and _USUAL_FILE not in sets:
        raise ValueError(f"has several weight files ({', '.join(sets)}): name one")
    if sets:
        name = _USUAL_FILE if _USUAL_FILE in sets else sets[0]
        members = [p for p in _visible(folder) if _set_of(p) == name]
        return min(members, key=lambda p: (p.name != name, not p.name.endswith(_INDEX)))
    if pickles := [p.name for p in _visible(folder) if p.suffix.lower() in _PICKLE_SUFFIXES]:
        raise ValueError(f"has no {SUFFIX} file, and {pickles[0]} presumably {PICKLED}")
    raise FileNotFoundError(errno.ENOENT, f"No {SUFFIX} file in the folder", os.fspath(folder))


def _visible(folder: Path) -> list[Path]:
    """macOS leaves a "._name" beside each file it copies."""
    return sorted(p for p in folder.iterdir() if not p.name.startswith("."))


def _set_of(path: Path) -> str:
    """The name that the weights of a shard or an index would have as one file."""
    shard = _SHARD.fullmatch(path.name)
    return shard[1] + SUFFIX if shard else path.name.removesuffix(".index.json")


def _sets(folder: Path) -> list[str]:
    return sorted({x for x in map(_set_of, _visible(folder)) if x.lower().endswith(SUFFIX)})


def _indexed(index: Path) -> list[str]:
    places = _read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and "/" not in name for name in names):
        raise ValueError(f"{index.name} must have a weight_map that names files of its own folder")
    return sorted(set(names))


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _JSON_MIB << 20 or not path.is_file():
        raise ValueError(f"{path.name} is not a file of at most {_JSON_MIB} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return content
