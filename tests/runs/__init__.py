"""Run folders of format version 1, with their data. Commit f30fdd4 wrote them, by `write`.

Each run was stopped after two of its four epochs. `expected.json` has what that commit's `predict`
and `eval` then gave, and the metrics with which it finished the run.
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from kancil._cli import loop, main
from kancil._cli.classify import networks
from kancil._cli.run_folder import RunFolder

HERE = Path(__file__).parent
DATA = {"on-images": "images", "on-arrays": "arrays.npz"}


def narrow_convnet():
    """A sixteenth of the channels keeps the checkpoints small."""
    block = networks._block
    return mock.patch.object(networks, "_block", lambda channels: block(channels // 16))


def output(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([str(arg) for arg in argv])
    return out.getvalue()


def _write_data():
    """With what later versions read in another way, or refuse."""
    rng = np.random.default_rng(0)
    for label, name in enumerate("ab"):
        for i in range(6):
            values = rng.integers(0, 2048, (8, 8)).astype(np.uint16)
            values[4 * label : 4 * label + 4] += 2047
            path = HERE / "images" / name / ("day", "night")[i % 2] / str(i)
            path.parent.mkdir(parents=True, exist_ok=True)
            deep, shallow = Image.fromarray(values), Image.fromarray(np.uint8(values >> 8))
            if i == 0:
                shallow.save(path.with_suffix(".jpg"), xmp=b'<x tiff:Orientation="6"/>')
                shallow.save(path.with_suffix(".tga"))
            elif i == 1:
                deep.save(path.with_suffix(".tif"), tiffinfo={262: 0})  # WhiteIsZero
            else:
                deep.save(path.with_suffix(".png"))
    y = np.arange(20) % 2
    x = rng.integers(0, 128, (20, 4, 4, 3), np.uint8) + np.uint8(100 * y)[:, None, None, None]
    np.savez(HERE / "arrays.npz", x=x[:16], y=y[:16], x_val=x[16:], y_valid=y[16:])


def write():
    _write_data()
    expected, train_epoch = {}, loop.train_epoch

    def two_epochs(*args):
        if args[-1] == "Epoch 3/4":
            raise KeyboardInterrupt
        return train_epoch(*args)

    with narrow_convnet(), mock.patch.object(RunFolder, "draw"), contextlib.chdir(HERE):
        for run, data in DATA.items():
            with mock.patch.object(loop, "train_epoch", two_epochs):
                options = ["--epochs=4", "--batch-size=4", "--lr=0.01", "--crop=0.2", "--flip"]
                output("train", "--data", data, "--output", run, *options)
            expected[run] = {
                "predict": json.loads(output("predict", run, "images", "--json")),
                "eval": json.loads(output("eval", run, "--json")),
            }
            with tempfile.TemporaryDirectory() as copy:
                shutil.copytree(run, copy, dirs_exist_ok=True)
                output("train", "--output", copy, "--resume")
                metrics = np.loadtxt(f"{copy}/metrics.csv", delimiter=",", skiprows=1)
            expected[run]["metrics"] = metrics.tolist()
            settings = Path(run, "settings.json")
            settings.write_text(settings.read_text().replace(str(HERE), "/data"))
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
