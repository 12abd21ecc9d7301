"""Writes folders of images, and runs the command line on them."""

import numpy as np
import pytest
from PIL import Image

from kancil._cli import main
from kancil._cli.run_folder import RunFolder


def pattern(label, seed, height=20, width=20):
    """Noise, in which a bright channel marks the class."""
    pixels = np.random.default_rng([label, seed]).integers(0, 100, (height, width, 3), np.uint8)
    pixels[..., label % 3] += 150
    return pixels


def write_images(folder, classes=("a", "b", "c"), count=10, side=20, suffix=".png", seed=0):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            image = Image.fromarray(pattern(label, seed + i, side + i % 3, side + i % 2))
            image.save(folder / name / f"{i}{suffix}")
    return folder


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs' training."""
    monkeypatch.setattr(RunFolder, "draw", lambda *_: None)


@pytest.fixture
def kancil(capsys, tmp_path, monkeypatch):
    """Runs in `tmp_path` and checks the status. Gives stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, status=0):
        try:
            result = main([str(arg) for arg in argv])
        except SystemExit as stop:
            result = stop.code
        out, err = capsys.readouterr()
        assert result == status, err
        assert all(line.startswith("kancil: ") for line in err.splitlines())
        assert err.count("kancil: error:") == bool(status)
        return out, err

    return run
