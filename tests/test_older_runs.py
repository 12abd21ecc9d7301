"""Run folders of format version 1 give what the release that wrote them gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import runs
from image_files import kancil, no_pictures  # noqa: F401

# ruff: noqa: F811

EXPECTED = json.loads((runs.HERE / "expected.json").read_text())
each_run = pytest.mark.parametrize("run", runs.DATA)


@pytest.fixture(autouse=True)
def _copies(kancil, no_pictures):
    shutil.copytree(runs.HERE, ".", dirs_exist_ok=True)
    with runs.narrow_convnet():
        yield


@each_run
def test_it_predicts_and_scores_as_it_did(kancil, run):
    predicted, scored = EXPECTED[run]["predict"], EXPECTED[run]["eval"]
    results = json.loads(kancil("predict", run, *(x["path"] for x in predicted), "--json")[0])
    for result, expected in zip(results, predicted, strict=True):
        assert result["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    result = json.loads(kancil("eval", run, "--data", runs.DATA[run], "--json")[0])
    assert result == scored | {"loss": pytest.approx(scored["loss"], abs=1e-5), "left_out": 0}
    kancil("export", run, "model.onnx")


@each_run
def test_it_resumes_as_it_would_have(kancil, run):
    out, _ = kancil("train", "--output", run, "--resume", "--data", runs.DATA[run])
    assert "2 of 4 epochs done" in out
    metrics = np.loadtxt(f"{run}/metrics.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(metrics, EXPECTED[run]["metrics"], atol=2e-3)
    last = json.loads(kancil("eval", run, "--checkpoint=last", "--json")[0])
    assert last["loss"] == pytest.approx(metrics[-1, 3], abs=1e-5)


def test_its_training_images_never_count(kancil):
    def scored(status=0):
        argv = ["on-images", "--data=moved", "--class-level=1", "--json"]
        return kancil("eval", *argv, status=status)

    shutil.copytree("images", "moved")
    with open("moved/a/day/2.png", "ab") as file:
        file.write(b"edited")
    assert "no image that the run held out" in scored(status=1)[1]
    settings = Path("on-images/settings.json")
    settings.write_text(settings.read_text().replace("/data/images", "images"))
    assert json.loads(scored()[0])["images"] in (1, 2)


def test_it_takes_other_data_only_on_its_scale(kancil):
    x, y = np.random.default_rng(1).integers(0, 228, (40, 4, 4, 3)), np.arange(40) % 2
    for values, status in [(x, 0), (x / 255, 0), (x / 100, 1), (x * 16, 1), (x - 114, 1)]:
        np.savez("new.npz", x=values, y=y)
        kancil("eval", "on-arrays", "--data=new.npz", status=status)
