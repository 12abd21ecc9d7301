"""Files that cannot be run get a clear error, before anything runs."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from kancil import sonnx
from sonnx.helpers import assert_close, model_of, node, noise

W, X = noise(40, 40), noise(2, 40)


def dense():
    return model_of([node("MatMul", "x,W")], ["n", 40], W=W)


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, with its weight in the file beside it."""
    path = tmp_path / "modèle" / "m.onnx"
    path.parent.mkdir()
    sonnx.save(dense(), path, save_as_external_data=True, location="m.data")
    return path


def test_external_data_is_found_beside_the_model(external):
    assert external.stat().st_size < W.nbytes
    for source in (external, str(external), sonnx.load(external)):
        assert_close(sonnx.prepare(source).run([X])[0], X @ W)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, way):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    external.with_name("link").symlink_to(outside)
    external.with_name("folder").symlink_to(tmp_path)
    places = {"parent": "../m.data", "absolute": str(outside), "linked folder": "folder/m.data"}
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = places.get(way, "link")
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match=r"m\.onnx cannot be read with its external data"):
        sonnx.SONNXModel(external)


@pytest.mark.parametrize("shared", [(), ("m.data",), ("m.data", "m.onnx")])
def test_external_data_is_found_in_a_hugging_face_cache(external, tmp_path, shared):
    repository = tmp_path / "hub" / "models--a--b"
    snapshot = repository / "snapshots" / "0123" / "onnx"
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    for i, name in enumerate(["m.onnx", "m.data"]):
        blob = repository / "blobs" / f"etag{i}"
        if name in shared:
            (tmp_path / "hub" / "blobs" / f"0{i}").mkdir(parents=True)
            blob.symlink_to(f"../../blobs/0{i}/hash")
        external.with_name(name).rename(blob.resolve())
        (snapshot / name).symlink_to(f"../../../blobs/etag{i}")
    assert_close(sonnx.prepare(snapshot / "m.onnx").run([X])[0], X @ W)
    blob.resolve().rename(tmp_path / "elsewhere")
    blob.resolve().symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="outside the model's folder"):
        sonnx.prepare(snapshot / "m.onnx")


def test_external_data_may_be_linked_within_the_folder_or_have_a_second_name(external, tmp_path):
    real = external.with_name("m.data").rename(external.with_name("real"))
    external.with_name("m.data").symlink_to("real")
    (tmp_path / "backup").hardlink_to(real)
    (tmp_path / "linked").symlink_to(external.parent)
    with external.open("rb") as file:
        for source in (external, tmp_path / "linked" / "m.onnx", sonnx.load(file)):
            assert_close(sonnx.prepare(source).run([X])[0], X @ W)


def test_external_data_that_is_short_missing_or_not_loaded(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(ValueError, match="give the model's path"):
        sonnx.prepare(onnx.load(external, load_external_data=False))
    data = external.with_name("m.data")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"external data.*exceeds"):
        sonnx.prepare(external)
    data.unlink()
    with pytest.raises(ValueError, match=r"external data.*m\.data"):
        sonnx.prepare(external)


def test_a_file_that_is_cut_short_or_is_no_model(tmp_path):
    whole, path = (
        model_of([node("Add", "x,b")], [2], b=noise(2)).SerializeToString(),
        tmp_path / "m.onnx",
    )
    others = [pickle.dumps({"W": W}), b"PK\x03\x04" + bytes(50), b"version https://git-lfs\n"]
    for content in [whole[:n] for n in range(len(whole))] + others:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"m\.onnx is not an ONNX model, or is cut short"):
            sonnx.prepare(path)
    with pytest.raises(FileNotFoundError):
        sonnx.prepare(tmp_path / "absent.onnx")


def test_all_unsupported_ops_are_named_at_once():
    branch = helper.make_graph([node("Det", "x", "d")], "branch", [], [])
    proto = dense()
    proto.graph.node.extend(
        [
            node("LSTM", "y", "a"),
            node("Conv", "a", "b", domain="com.example"),
            node("If", "b", "c", then_branch=branch, else_branch=branch),
            node("LSTM", "c", "e"),
        ]
    )
    with pytest.raises(NotImplementedError, match=r"ops: Det, LSTM, com\.example\.Conv$"):
        sonnx.prepare(proto)
    assert not sonnx.Backend.is_compatible(proto)
    assert sonnx.Backend.is_compatible(dense())


@pytest.mark.parametrize(
    ("damage", "kind", "message"),
    [
        (lambda m: setattr(m.opset_import[0], "version", 99), NotImplementedError, "opset 99"),
        (lambda m: setattr(m, "ir_version", 99), NotImplementedError, "IR version 99"),
        (lambda m: m.graph.initializer[0].dims.append(2**40), ValueError, "'W' lacks the data"),
        (lambda m: m.graph.initializer.pop(), ValueError, r"reads \['W'\]"),
        (lambda m: m.graph.node[0].input.pop(), ValueError, "MatMul.*not valid"),
        (lambda m: m.graph.node.pop(), ValueError, r"defines its outputs \['y'\]"),
        (lambda m: m.graph.node.append(node("Neg", "x")), ValueError, "a second time"),
        (
            lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", TensorProto.STRING),
            NotImplementedError,
            "'x' has dtype STRING",
        ),
    ],
)
def test_a_damaged_or_newer_model(damage, kind, message):
    proto = dense()
    damage(proto)
    with pytest.raises(kind, match=message):
        sonnx.prepare(proto)


def test_an_op_from_before_numpy_broadcasting_is_refused():
    with pytest.raises(NotImplementedError, match="Add before opset 7"):
        sonnx.prepare(model_of([node("Add", "x,x")], [2], opset=6))


def test_an_error_while_running_names_the_node():
    rep = sonnx.prepare(model_of([node("MatMul", "x,W", name="head")], ["n", "d"], W=W))
    with pytest.raises(ValueError, match=r"node 'head' \(MatMul\).*inner sizes are 3 and 40"):
        rep.run([noise(2, 3)])


@pytest.mark.parametrize(
    "only",
    [
        node("ConstantOfShape", "huge"),
        node("Expand", "x,huge"),
        node("Tile", "x,huge"),
        node("Resize", "x,,,huge"),
    ],
    ids=lambda only: only.op_type,
)
def test_a_huge_result_is_refused_before_memory_is_taken(only):
    rep = sonnx.prepare(model_of([only], [1, 1], huge=[2**24, 2**24]))
    with pytest.raises(MemoryError, match="MiB"):
        rep.run([np.ones((1, 1))])


def test_a_missing_extra_names_its_install_command():
    code = "import sys; sys.modules['onnx'] = None; from kancil import sonnx; sonnx.export"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", [b"Relu", b"middle"])
def test_a_name_that_is_not_text_is_damage(tmp_path, name):
    whole = model_of([node("Relu", "x", "middle"), node("Neg", "middle")], (2,)).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(whole.replace(name, b"\xff" + name[1:]))
    with pytest.raises(ValueError, match=r"damaged: the name .* is not UTF-8"):
        sonnx.prepare(tmp_path / "m.onnx")
