"""The examples run as a user would run them, and learn."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    """The figures that an example prints, by their labels."""
    output = subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)
    pairs = (line.split(": ") for line in output.splitlines())
    return {label: float(value) for label, value in pairs}


def test_dcgan_draws_digits_of_most_classes(tmp_path):
    figures = run("dcgan.py", tmp_path / "new")
    assert figures["distance after"] < 0.25 < figures["distance before"]
    assert figures["classes after"] >= 8
    pixels = np.asarray(Image.open(tmp_path / "new" / "dcgan.png")) / 255
    real, drawn = np.split(pixels, [len(pixels) // 4])
    assert abs(drawn.mean() - real.mean()) < 0.05
    assert abs(drawn.std() - real.std()) < 0.05


def test_image_to_image_restores_pictures(tmp_path):
    figures = run("image_to_image.py", tmp_path)
    trivial = min(figures["error of the input"], figures["error of plain grey"])
    assert figures["error of the output"] < trivial / 4
    pixels = np.asarray(Image.open(tmp_path / "image_to_image.png")) / 255
    spoiled, restored, clean = np.split(pixels, 3)
    assert np.abs(restored - clean).mean() < np.abs(spoiled - clean).mean() / 4


def test_two_scales_reads_digits_of_both_sizes():
    figures = run("two_scales.py")
    assert figures["accuracy on small digits"] > 0.93
    assert figures["accuracy on large digits"] > 0.93


def test_the_step_by_hand_learns():
    figures = run("by_hand.py")
    assert figures["accuracy before"] < 0.3
    assert figures["accuracy after"] > 0.96


@pytest.mark.parametrize("name", ["diffusion.py", "gradient_penalty.py"])
def test_generators_draw_digits_of_most_classes(name):
    figures = run(name)
    assert figures["distance to the nearest held-out digit"] < 0.3
    assert figures["classes"] >= 8
    assert abs(figures.get("length of the critic's gradient", 1) - 1) < 0.2


def test_the_transformer_repeats_backwards():
    assert run("transformer.py")["right"] > 0.98


def test_grad_cam_lights_the_one_thing_in_a_picture(tmp_path):
    pixels = np.full((256, 256, 3), 200, np.uint8)
    pixels[30:110, 30:110] = (np.indices((80, 80)) // 10).sum(0)[..., None] % 2 * 255
    Image.fromarray(pixels).save(tmp_path / "board.png")
    run("grad_cam.py", tmp_path / "board.png", tmp_path / "out.png")
    lit = np.asarray(Image.open(tmp_path / "out.png"))
    assert lit[24:94, 24:94].max() > 200 and lit[140:].max() < 60  # unlit white is 51
