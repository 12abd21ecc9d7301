"""From a folder of images to predictions and an ONNX file."""

import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageOps

from image_files import kancil, no_pictures, pattern, write_images  # noqa: F401
from kancil import data, models, tensor
from kancil._checkpoint import files
from kancil._cli import loop, main, pictures
from kancil._cli.classify.objectives import Objective
from kancil._cli.classify.per_class import confusion
from kancil._cli.classify.preprocessing import Preprocessing
from kancil._cli.history import History
from kancil.data._source import Part
from kancil.models._config import Inputs
from kancil.models._pretrained import _pytorch_name

# ruff: noqa: F811

CLASSES = ["$\\bad{$ 猫", "=1+1", 'café, "x"\n\x1b[2J']


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_images(root / "data", CLASSES)
    assert main(["train", f"--data={root}/data", "--epochs=3", f"--output={root}/run"]) == 0
    return root


@pytest.fixture
def run(trained, tmp_path):
    """A copy, far from its data."""
    return Path(shutil.copytree(trained / "run", tmp_path / "run"))


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_run_folder(run):
    assert set(os.listdir(run)) == {
        *(".lock", "settings.json", "classes.json", "preprocessing.json", "best.zip", "last.zip"),
        *("metrics.csv", "per-class.csv", "curves.png", "confusion.png"),
    }
    assert json.loads((run / "classes.json").read_bytes()) == CLASSES
    assert [row["class"] for row in table(run / "per-class.csv")] == [
        CLASSES[0],
        "'=1+1",
        CLASSES[2],
    ]
    metrics = table(run / "metrics.csv")
    assert [row["epoch"] for row in metrics] == ["1", "2", "3"]
    assert float(metrics[-1]["held_out_accuracy"]) == 1
    assert Image.open(run / "curves.png").format == "PNG"


def test_predict(kancil, run):
    write_images(Path("new"), count=1, side=50, suffix=".jpg")
    Path("bad.jpg").write_text("<html>")
    out, err = kancil("predict", run, "new/b/0.jpg", "bad.jpg", "new/c", status=1)
    assert out == 'new/b/0.jpg\t=1+1\nnew/c/0.jpg\tcafé, "x"\\n\\x1b[2J\n'
    assert re.fullmatch(".*skipped bad.jpg: is not an image.*\n.*skipped 1 of 3 images\n", err)
    assert len(kancil("predict", run, "new/b", "--top", 2)[0].split("\t")) == 5
    results = json.loads(kancil("predict", run, "new", "--json")[0])
    assert [result["class"] for result in results] == CLASSES
    assert sum(results[0]["probabilities"].values()) == pytest.approx(1)


def test_onnx_runtime_follows_the_metadata_to_predicts_answers(kancil, run):
    paths = sorted(write_images(Path("new"), count=2, side=90, suffix=".jpg").glob("*/*"))
    results = json.loads(kancil("predict", run, *paths, "--json")[0])
    kancil("export", run, "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    classes, steps = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])
    size = steps["shape"][:0:-1]
    pixels = np.stack([ImageOps.fit(Image.open(path), size, Image.BILINEAR) for path in paths])
    x = (pixels * steps["pixel_scale"] - steps["mean"]) / steps["std"]
    [logits] = session.run(
        None, {session.get_inputs()[0].name: np.float32(x.transpose(0, 3, 1, 2))}
    )
    logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    expected = [[result["probabilities"][name] for name in classes] for result in results]
    np.testing.assert_allclose(logs, np.log(expected), atol=1e-3)


def test_eval_takes_the_held_out_part_or_matches_classes_by_name(kancil, run, trained):
    own = json.loads(kancil("eval", run, "--json")[0])
    assert (own["part"], own["images"]) == ("held-out", 6)
    row = table(run / "metrics.csv")[own["epoch"] - 1]
    assert own["loss"] == pytest.approx(float(row["held_out_loss"]), abs=1e-5)
    shutil.copytree(trained / "data", "moved")
    assert "(6 of 6)" in kancil("eval", run, "--data", "moved")[0]
    shutil.rmtree(write_images(Path("new"), CLASSES, seed=50) / CLASSES[0])
    Image.fromarray(pattern(0, 50)).save("new/=1+1/wrong.png")
    other = json.loads(kancil("eval", run, "--data", "new", "--json")[0])
    assert (other["part"], other["images"], other["correct"]) == ("all", 21, 20)
    assert other["classes"][1]["mistaken_for"] == {CLASSES[0]: 1}
    os.rename("new/=1+1", "new/dog")
    assert "has no class 'dog'" in kancil("eval", run, "--data", "new", status=1)[1]


def test_the_best_checkpoint_is_the_best_epochs(kancil, monkeypatch, no_pictures):
    evaluate, accuracies = Objective.evaluate, iter([0.5, 1.0, 0.0])

    def scripted(*args):
        score, guesses = evaluate(*args)
        return score._replace(metric=next(accuracies)), guesses

    with monkeypatch.context() as patch:
        patch.setattr(Objective, "evaluate", scripted)
        out, _ = kancil("train", "--data", write_images(Path("d")), "--epochs=3", "--output=r")
    assert "Best:   epoch 2, 100.00%" in out
    for checkpoint, epoch in (("best", 2), ("last", 3)):
        result = json.loads(kancil("eval", "r", "--json", "--checkpoint", checkpoint)[0])
        assert result["epoch"] == epoch
        expected = float(table("r/metrics.csv")[epoch - 1]["held_out_loss"])
        assert result["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("error")
def test_pictures_take_any_names_and_many_classes():
    names = [*CLASSES, "\U0010fffd", "long " * 50, *map(str, range(40))]
    rows = [{"class": n, "images": 2, "correct": 1, "mistaken_for": {"1": 1}} for n in names]
    assert confusion(rows, 1).startswith(b"\x89PNG")
    script = "\N{MATHEMATICAL SCRIPT CAPITAL A}"  # which the first font lacks
    with pictures.new_figure(1, 1):
        assert pictures.legible(["$é$", "\U0010fffd", script]) == ["$é$", "\\U0010fffd", script]
    assert History(np.float32([[0, 0, 2, 0.5], [0, 0, 1, 0.5], [0, 0, 0, 0.4]])).best == 2


def test_a_run_without_matplotlib_or_some_images_succeeds(kancil, monkeypatch):
    write_images(Path("d"), count=3)
    Path("d/a/bad.png").touch()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.style", None)
        _, err = kancil("train", "--data=d", "--epochs=1", "--output=r")
    named, total, hint = err.splitlines()
    assert ("d/a/bad.png" in named, "[plot]" in hint, "1 image in all" in total) == (True,) * 3
    kancil("train", "--output=r", "--resume")
    assert Path("r/confusion.png").exists()


def test_photos_get_resnet_and_crops_but_no_flips(kancil, no_pictures):
    out, _ = kancil("train", "--data", write_images(Path("d"), count=3, side=66), "--epochs=1")
    assert re.search("3x66x66, 3 classes\n.*\nModel:  resnet18.*\nRecipe: adamw.*crops", out)
    assert "flips" not in out


def write_weights(path, network=models.resnet18):
    net = network(7)
    net.compile([tensor.Tensor((1, 3, 32, 32))])
    weights = {_pytorch_name(k): tensor.to_numpy(t) for k, t in net.get_states().items()}
    weights |= {k: v.T.copy() for k, v in weights.items() if v.ndim == 2}
    safetensors.numpy.save_file(weights, path)
    return weights


def test_fine_tuning_follows_the_weights_config(kancil, no_pictures):
    def train(config, status=0):
        Path("w/config.json").write_text(json.dumps(config))
        return kancil("train", "--data=d", "--pretrained=w", "--epochs=1", status=status)

    os.mkdir("w"), write_images(Path("d"), count=2)
    write_weights("w/model.safetensors", models.mobilenet_v2)
    inputs = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 32, 32]}
    good = {"architecture": "mobilenetv2_100", "pretrained_cfg": inputs}
    assert "Model:  mobilenet_v2" in train(good)[0]
    steps = json.loads(Path("runs/d/preprocessing.json").read_text())
    assert [steps[x] for x in ("mean", "std", "shape")] == [[127.5] * 3, [63.75] * 3, [3, 32, 32]]
    for change, message in [
        ({"architecture": "resnetblur18"}, "architecture 'resnetblur18', but the model is"),
        ({"model_args": {"output_stride": 8}}, "output_stride 8, which mobilenet_v2 lacks"),
        ({"global_pool": "max"}, "global_pool 'max'"),
        ({"pretrained_cfg": {"mean": [124, 116, 104]}}, "mean must be 1 or 3 numbers"),
        ({"pretrained_cfg": {"input_size": "big"}}, "input_size must be"),
    ]:
        assert message in train(good | change, status=1)[1]
    shutil.rmtree("w")
    assert "3x32x32" in kancil("train", "--output=runs/d", "--resume")[0]


def test_fine_tuning_gives_a_sensors_values_the_contrast_of_photos():
    x = np.random.default_rng(0).integers(200, 377, (10, 3, 8, 8)).astype(np.uint16)
    part = Part.of_arrays(data.ArrayDataset(x, [0] * 10))
    inputs = Preprocessing.fit(part, Inputs()).normalized(x)
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=0.05)


def test_fine_tuning_starts_from_the_weights_and_needs_them_no_more(kancil, no_pictures):
    weights = write_weights("w.safetensors")
    np.savez("d.npz", x=np.stack([pattern(0, i)[..., 0] for i in range(10)]), y=np.arange(10) % 2)
    options = ["--image-size=32", "--epochs=1", "--lr=1e-9", "--output=r"]
    out, err = kancil("train", "--data=d.npz", "--pretrained=w.safetensors", *options)
    assert ("3x32x32" in out, err) == (True, "")
    np.testing.assert_allclose(
        files.read("r/best.zip")["conv1.W"], weights["conv1.weight"], atol=1e-6
    )
    steps = json.loads(Path("r/preprocessing.json").read_text())
    assert steps["mean"] == pytest.approx([123.675, 116.28, 103.53])
    os.remove("w.safetensors")
    assert "of 2)" in kancil("eval", "r")[0]


def test_a_run_on_arrays_from_0_to_1_takes_image_files(kancil, no_pictures):
    labels = np.arange(60) % 3
    np.savez("d.npz", x=np.stack([pattern(y, i) for i, y in enumerate(labels)]) / 255, y=labels)
    kancil("train", "--data=d.npz", "--epochs=2", "--batch-size=8", "--lr=0.005", "--output=r")
    held = json.loads(kancil("eval", "r", "--json")[0])
    new = json.loads(
        kancil("eval", "r", "--json", "--data", write_images(Path("new"), "012", seed=99))[0]
    )
    assert (held["accuracy"], new["accuracy"]) == (1, 1)
    assert new["loss"] == pytest.approx(held["loss"], abs=0.1)


def test_a_held_out_part_may_lack_the_last_classes(kancil, no_pictures):
    x = np.stack([pattern(i % 3, i, 8, 8) for i in range(30)])
    np.savez("d.npz", x=x, y=np.arange(30) % 3, x_val=x[:3], y_val=[0, 0, 0])
    kancil("train", "--data=d.npz", "--epochs=1", "--output=r")
    assert [row["images"] for row in table("r/per-class.csv")] == ["3", "0", "0"]


def test_arrays_a_little_past_1_are_not_taken_for_dark_pixels(kancil, run, no_pictures):
    x = np.stack([pattern(i % 2, i, 8, 8) for i in range(10)]) / 240
    np.savez("d.npz", x=x, y=np.array(CLASSES)[np.arange(10) % 2])
    assert "these are from 0 to 1.038" in kancil("eval", run, "--data=d.npz", status=1)[1]
    kancil("train", "--data=d.npz", "--epochs=1", "--output=r")
    _, err = kancil("predict", "r", write_images(Path("new"), count=1), status=1)
    assert "cannot take image files" in err


def test_a_run_without_its_last_checkpoint_keeps_its_best(kancil, run):
    best = (run / "best.zip").read_bytes()
    (run / "last.zip").unlink()
    assert "would replace its best.zip" in kancil("train", "--output=run", "--resume", status=1)[1]
    assert (run / "best.zip").read_bytes() == best
    assert "use --checkpoint best" in kancil("eval", run, "--checkpoint=last", status=1)[1]


def test_renamed_classes_reach_the_tables(kancil, run, no_pictures):
    (run / "classes.json").write_text('["x", "y", "z"]')
    assert "Labels: 'x', 'y', 'z'\n" in kancil("train", "--output=run", "--resume")[0]
    assert [row["class"] for row in table(run / "per-class.csv")] == ["x", "y", "z"]
    (run / "classes.json").write_text('["x", "y"]')
    assert "names 2 classes, but" in kancil("train", "--output=run", "--resume", status=1)[1]


def test_mistakes_get_one_line(kancil, run, monkeypatch):
    write_images(Path("d"), count=3)
    for argv, status, message in [
        ("predict d x.png", 1, "d holds no run"),
        ("predict run typo.png", 1, "typo.png: No such file"),
        ("export run run/best.zip", 2, "ends in .onnx"),
        ("export run nowhere/a.onnx", 1, "nowhere/a.onnx: No such file"),
        ("train --data d/a", 1, "put each class's images in a subfolder"),
        ("train --data d --output d/run", 1, "would be taken for a class"),
        ("train --data d --pretrained --model lenet", 1, "for lenet, give it a SOURCE"),
        ("train --output run --resume --pretrained", 1, "began without --pretrained"),
    ]:
        assert message in kancil(*argv.split(), status=status)[1]
    good = json.loads((run / "preprocessing.json").read_text())
    for name, content, message in [
        ("preprocessing.json", good | {"std": [1]}, "std must be a list with a number for each"),
        ("preprocessing.json", good | {"shape": "big"}, "must be an integer"),
        ("classes.json", ["a", "a", "b"], "has a class name twice"),
    ]:
        (run / name).write_text(json.dumps(content))
        assert re.search(f"{name}: .*{message}", kancil("predict", run, "d", status=1)[1])
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "[onnx]" in kancil("export", run, "a.onnx", status=1)[1]


def test_a_log_gets_whole_lines_of_progress(capsys, monkeypatch):
    monkeypatch.setattr(loop, "_LOG_SECONDS", 1e-6)
    assert main(["train", "--epochs=1"]) == 0
    err = capsys.readouterr().err
    assert re.fullmatch(r"((Epoch 1/1|Evaluating): \d+%, [ -~]+\n)+", err)
    assert re.search(r"\d left, [\d,]+ images/s, loss", err)
