"""`inference.load`, and `kancil export --int8`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from kancil import autograd, data, inference, sonnx
from kancil._cli import main
from sonnx.helpers import model_of, node, noise

W = noise(6, 4)


@pytest.fixture
def dense(tmp_path):
    sonnx.save(model_of([node("MatMul", "x,W")], ["n", 6], W=W), tmp_path / "m.onnx")
    return inference.load(tmp_path / "m.onnx", threads=1)


def test_many_threads_get_their_own_answers(dense, training):
    xs = [noise(1 + i % 5, 6, seed=i) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(xs, pool.map(dense, xs), strict=True):
            np.testing.assert_allclose(y, x @ W, atol=1e-5)
    assert autograd.training


def test_a_wrong_shape_is_refused(dense):
    with pytest.raises(ValueError, match=r"\(2, 5\)"):
        dense(noise(2, 5))


def test_shapes_may_depend_on_values(tmp_path):
    sonnx.save(model_of([node("NonZero", "x")], [4]), tmp_path / "m.onnx")
    assert inference.load(tmp_path / "m.onnx")(np.float32([0, 2, 0, 1])).tolist() == [[1, 3]]


def test_integer_inputs_are_warmed_up_as_integers(tmp_path):
    proto = model_of([node("Gather", "W,x")], ["n", 3], W=W)
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    sonnx.save(proto, tmp_path / "m.onnx")
    loaded, ids = inference.load(tmp_path / "m.onnx"), np.array([[5, 0, 2]])
    warm = [*loaded.net._replayer.recorded]
    for _ in range(3):
        np.testing.assert_array_equal(loaded(ids), W[ids])
    assert [*loaded.net._replayer.recorded] == warm


def test_a_run_folder_and_its_int8_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert not main(["train", "--output=r", "--epochs=3"])
    assert not main(["export", "r", "m.onnx", "--int8"])
    assert "layers are int8" in capsys.readouterr().out
    run, small = inference.load("r"), inference.load("m.onnx")
    assert run.metadata == small.metadata
    held, steps = data.load_digits()[1], json.loads(run.metadata["preprocessing"])
    x, labels = next(iter(data.Batches(held, len(held), mean=steps["mean"], std=steps["std"])))
    assert (run(x).argmax(1) == labels).mean() > 0.9
    assert (run(x).argmax(1) == small(x).argmax(1)).mean() > 0.98
    with pytest.raises(ValueError, match="needs its model's source"):
        inference.load("r/best.zip")
