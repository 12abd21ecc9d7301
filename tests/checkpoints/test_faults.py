"""Bad files, full disks and kills: each leaves the model and the last checkpoint as they were."""

import errno
import io
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import float8_e5m2

from checkpoints import everything, room_for, trained
from kancil import opt
from kancil._checkpoint import files, format

each_format = pytest.mark.parametrize("suffix", [".zip", ".safetensors"])


@pytest.fixture
def saved(tmp_path):
    def save(suffix=".zip", steps=1, **settings):
        net, *_ = trained(steps, seed=7, **settings)
        net.save_states(tmp_path / f"net{suffix}", {"epoch": 1}, optimizer=net.optimizer)
        return tmp_path / f"net{suffix}"

    return save


def assert_refused(path, message, net=None):
    net = net or trained(2)[0]
    before = everything(net)
    with pytest.raises(ValueError, match=f"^load_states: {path}: .*{message}"):
        net.load_states(path, optimizer=net.optimizer)
    assert everything(net) == before


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def repack(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as archive:
        old = {name: archive.read(name) for name in archive.namelist()}
    path.write_bytes(zipped(old | members, method))


@each_format
def test_a_file_cut_anywhere(saved, suffix):
    path, net = saved(suffix), trained(2)[0]
    whole = path.read_bytes()
    for length in [*range(12), *range(12, len(whole), 401), *range(len(whole) - 60, len(whole))]:
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated", net)


def test_a_changed_byte_in_a_zip_is_noticed_or_harmless(saved):
    path, net = saved(), trained(0)[0]
    whole = path.read_bytes()
    net.load_states(path, optimizer=net.optimizer)
    right, refused = everything(net), 0
    for at in [*range(70), *range(70, len(whole), 401), *range(len(whole) - 260, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        try:
            net.load_states(path, optimizer=net.optimizer)
        except ValueError:
            refused += 1
        assert everything(net) == right
    assert refused > len(whole) // 401


@each_format
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.b": None, "fc.W": None}, "not in the file: fc.W, fc.b$"),
        ({"fc.c": [0.0]}, "not in the model: fc.c$"),
        ({"fc.W": np.zeros((3, 64))}, r"shape: fc.W \(3, 64\) for the model's \(64, 3\)$"),
        ({"fc.b": [1, 2, 3]}, "dtype: fc.b int64 for the model's float32$"),
        ({"__optimizer__/moments/fc.b": [0.0]}, r"moments of fc.b has shape \(1,\), not \(3,\)"),
        ({"__optimizer__/step_counter": None}, "saved without optimizer="),
        ({"__optimizer__/step_counter": [1, 2]}, "2 elements"),
        ({"__optimizer__/calls": 1}, "does not accumulate"),
        ({"__random__/0": [1.0, 2.0]}, "random state"),
        ({"__aux__/epoch": 2**40}, "int32"),
    ],
)
def test_a_mismatch(saved, suffix, changes, message):
    arrays = files.read(path := saved(suffix)) | changes
    files.write(path, {name: np.asarray(a) for name, a in arrays.items() if a is not None})
    assert_refused(path, message)
    assert_refused(path, message, trained(0)[0])


def test_another_optimizer(saved):
    assert_refused(saved(optimizer=opt.Adam()), r"another optimizer.*\['m', 'v'\].*\['moments'\]")
    assert_refused(saved(optimizer=opt.SGD()), r"another optimizer.*\[\].*\['moments'\]")


@each_format
def test_a_newer_version(saved, suffix, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", 2)
        path = saved(suffix)
    assert_refused(path, "format version 2, but this Kancil reads up to 1: upgrade")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["file", "array", "torch", "old torch"])
def test_a_pickle_is_never_run(saved, tmp_path, where):
    path, payload = saved(), MakesFolder(tmp_path / "ran")
    if where == "file":
        path.write_bytes(pickle.dumps(payload))
    elif where == "array":
        np.savez(data := io.BytesIO(), epoch=np.array([payload]))
        repack(path, {"tensor_dict.npz": data.getvalue()})
    else:
        torch = pytest.importorskip("torch")
        torch.save(payload, path, _use_new_zipfile_serialization=where == "torch")
    assert_refused(path, "never unpickles")
    assert not (tmp_path / "ran").exists()


def npy_header(shape, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
    return data.getvalue()


@pytest.mark.parametrize("nested", [False, True])
def test_a_zip_that_unpacks_past_the_limit_takes_no_memory(saved, nested):
    path = saved()
    with (
        zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb,
        bomb.open("a.npy" if nested else "tensor_dict.npz", "w") as member,
    ):
        for _ in range(257):
            member.write(bytes(2**20))
    if nested:
        repack(path, {"tensor_dict.npz": data.getvalue()})
    else:
        with zipfile.ZipFile(data, "a") as bomb:
            bomb.writestr("states_attr.json", "{}")
        path.write_bytes(data.getvalue())
    tracemalloc.start()
    try:
        assert_refused(path, "past the limit of 256 MiB or 100 times the file's size")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@each_format
def test_a_file_larger_than_memory(saved, suffix, monkeypatch):
    monkeypatch.setattr(format, "MEMORY", 1000)
    assert_refused(saved(suffix), "past this machine's")


@pytest.mark.parametrize(
    ("member", "content", "message"),
    [
        ("states_attr.json", "{", "is not JSON"),
        ("states_attr.json", "[" * 10**5, "is not JSON"),
        ("states_attr.json", " " * (2**24 + 1), "past the limit of 16 MiB"),
        ("states_attr.json", "[]", "must give each name a state_type"),
        ("states_attr.json", "{}", "only one of"),
        ("states_attr.json", json.dumps({"a": {"state_type": 2}}), "state_type of a is 2"),
        ("tensor_dict.npz", "text", "damaged"),
        ("tensor_dict.npz", zipped({"a.npy": "text"}), "a.npy is not a NumPy array"),
        ("tensor_dict.npz", zipped({"a.npy": npy_header((2**50,))}), "a.npy has 0 bytes"),
        ("tensor_dict.npz", zipped({"a.npy": npy_header((0,), "<c8")}), "dtype complex64"),
        ("tensor_dict.npz", zipped({"a.npy": "x"}, zipfile.ZIP_BZIP2), "neither stored nor"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_damaged_member(saved, member, content, message):
    repack(path := saved(), {member: content})
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html><html>", "neither a zip nor safetensors: it starts with b'<!DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (zipped({"cat.jpg": ""}), r"not a checkpoint.*\['cat.jpg'\]"),
        (safetensors.numpy.save({}, {"kancil_format": "one"}), "format version is 'one'"),
        (safetensors.numpy.save({"a": np.zeros(1, "c8")}), "a has dtype C64"),
        (safetensors.numpy.save({"a": np.zeros(1, float8_e5m2)}), "a has dtype F8_E5M2"),
        ((2**60).to_bytes(8, "little") + b"{}", "damaged"),
    ],
    ids=["html", "lfs", "zip", "version", "complex", "float8", "header"],
)
def test_another_kind_of_file(tmp_path, content, message):
    (tmp_path / "net").write_bytes(content)
    assert_refused(tmp_path / "net", message)


@each_format
def test_a_full_disk_leaves_the_last_checkpoint(saved, suffix):
    path, net = saved(suffix), trained(2)[0]
    whole = path.read_bytes()
    for room in [*range(0, len(whole), 1500), len(whole) - 1]:
        with pytest.raises(OSError) as raised, room_for(room):
            net.save_states(path, {"epoch": 2}, optimizer=net.optimizer)
        assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
        assert path.read_bytes() == whole
        assert list(path.parent.iterdir()) == [path]


@each_format
def test_a_kill_during_a_save_leaves_the_last_checkpoint(saved, suffix):
    whole = (path := saved(suffix)).read_bytes()
    # By default, the signal for a file past the limit ends the process on the spot.
    code = f"""
import resource, signal, safetensors.numpy
from checkpoints import room_for, trained
net, *_ = trained(2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
with room_for({len(whole) // 2}):
    net.save_states({str(path)!r}, optimizer=net.optimizer)
"""
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=Path(__file__).parents[1])
    assert done.returncode == -signal.SIGXFSZ
    assert [p.stat().st_size for p in path.parent.iterdir() if p != path] == [len(whole) // 2]
    assert path.read_bytes() == whole


def test_a_changed_byte_in_safetensors_is_noticed_or_harmless(saved):
    path, net = saved(".safetensors"), trained(0)[0]
    whole = path.read_bytes()
    net.load_states(path, optimizer=net.optimizer)
    start = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(start, len(whole), 997), len(whole) - 1]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert_refused(path, "damaged.*checksum", net)
    path.write_bytes(whole.replace(b"moments/fc.b", b"moments/fc.c"))
    assert_refused(path, "damaged.*checksum", net)


@each_format
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:.*FileIO:pytest.PytestUnraisableExceptionWarning"
)
def test_ctrl_c_anywhere_in_a_save_is_a_keyboard_interrupt(tmp_path, suffix):
    path, arrays = tmp_path / f"a{suffix}", {"a": np.ones(3), "__random__/0": np.ones(2)}
    files.write(path, arrays)

    def interrupt(frame, event, argument):
        """Python raises it as a function starts, and as one written in C returns."""
        nonlocal left
        if event in ("call", "c_return"):
            left -= 1
            if left == 0:
                raise KeyboardInterrupt

    for at in itertools.count(1):
        left = at
        try:
            sys.setprofile(interrupt)
            files.write(path, arrays)
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
            assert files.read(path).keys() == arrays.keys()
        if left > 0:
            break
    assert at > 100
    assert list(tmp_path.iterdir()) == [path]


def test_safetensors_that_is_cut_while_it_is_read(saved, monkeypatch):
    path = saved(".safetensors")
    monkeypatch.setattr(format, "check_version", lambda _: os.truncate(path, 0))
    assert_refused(path, "truncated or damaged")
