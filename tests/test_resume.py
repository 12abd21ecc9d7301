"""`kancil train --output` and `--resume`."""

import errno
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import Net, bits, room_for
from idx_files import write_folder
from kancil import model
from kancil._checkpoint import files
from kancil._cli import main, pictures
from kancil._cli.classify import training
from kancil._cli.classify.networks import NETWORKS
from kancil._cli.run_folder import RunFolder

# With 129 images, an epoch has four steps. The tests' `convnet` has dropout.
OPTIONS = ["--data", "data", "--epochs", "3", "--batch-size", "32", "--lr", "0.002", "--seed", "4"]
OPTIONS += ["--crop", "0.2", "--flip"]  # which threads prepare ahead
KILLED = """
import itertools, os, signal, sys
sys.path.insert(0, {tests!r})
from checkpoints import Net
from kancil import _cli

def fatal(function, calls=itertools.count(1)):
    def wrapper(*args):
        if next(calls) == {call}:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args)
    return wrapper

{function} = fatal({function})
_cli.classify.networks.NETWORKS["convnet"] = lambda classes, _: Net(classes)
_cli.main()
"""


@pytest.fixture
def train(capsys, tmp_path, monkeypatch):
    """Gives stdout and stderr, having checked the status, and that an error is one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(NETWORKS, "convnet", lambda classes, _: Net(classes))
    monkeypatch.setattr(pictures, "curves", lambda *_: b"")
    monkeypatch.setattr(training, "confusion", lambda *_: b"")
    write_folder(tmp_path / "data")

    def run(*argv, status=0):
        result = main(["train", *argv])
        out, err = capsys.readouterr()
        assert result == status, err
        assert not status or re.fullmatch("kancil: error: .*\n", err)
        return out + err

    return run


def contents(folder):
    return {
        path.name: bits(files.read(path)) if path.suffix == ".zip" else path.read_bytes()
        for path in Path(folder).iterdir()
    }


def epochs(out):
    return re.findall(r"^Epoch .*%", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("function", "call", "done", "mode"),
    [
        ("Net.__call__", 2, 0, []),
        ("Net.__call__", 8, 1, []),
        ("Net.__call__", 13, 2, ["--eager"]),
        ("os.replace", 8, 1, []),
        ("os.replace", 13, 3, []),
    ],
    ids=["in epoch 1", "in epoch 2", "eager in epoch 3", "in the second save", "after the last"],
)
def test_a_killed_run_ends_as_an_unbroken_one(train, function, call, done, mode):
    unbroken = train(*OPTIONS, *mode, "--output", "unbroken")
    code = KILLED.format(tests=str(Path(__file__).parent), function=function, call=call)
    command = [sys.executable, "-c", code, "train", *OPTIONS, *mode, "--output", "runs/a"]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = train("--output", "runs/a", "--resume")
    assert f"Output: runs/a, resumed with {done} of 3 epochs done" in resumed
    assert epochs(resumed) == epochs(unbroken)[done:]
    assert contents("runs/a") == contents("unbroken")


def test_a_full_disk_stops_a_run_that_can_then_go_on(train, monkeypatch):
    train(*OPTIONS, "--output", "unbroken")
    save = model.Model.save_states

    def save_once(net, path, *args, **kwargs):
        with room_for(2000 if path.exists() else 2**30):
            save(net, path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(model.Model, "save_states", save_once)
        assert "run/last.zip: File too large" in train(*OPTIONS, "--output", "run", status=1)
    assert "1 of 3 epochs done" in train(*OPTIONS, "--output", "run", "--resume")
    assert bits(files.read("run/last.zip")) == bits(files.read("unbroken/last.zip"))


def test_a_finished_run_reports_its_result_or_takes_more_epochs(train, monkeypatch):
    result = re.search(r"Held-out accuracy: .*\)", train(*OPTIONS, "--output", "run"))[0]
    before = contents("run")
    monkeypatch.chdir("data")
    again = train("--output", "../run", "--resume")
    assert (result in again, epochs(again), contents("../run")) == (True, [], before)
    longer = train("--output", "../run", "--resume", "--epochs", "4", "--threads", "1")
    assert [line[:9] for line in epochs(longer)] == ["Epoch 4/4"]
    assert "warning: the run was planned for 3 epochs" in longer
    assert "4 of 4 epochs done" in train("--output", "../run", "--resume")


def test_the_data_may_move_but_not_change(train):
    train(*OPTIONS, "--output", "run")
    os.rename("data", "moved")
    assert "data: No such file" in train("--output", "run", "--resume", status=1)
    train("--output", "run", "--resume", "--data", "moved")
    write_folder(Path("moved"), classes=2)
    assert "other training data" in train("--output", "run", "--resume", status=1)


def test_a_run_is_never_overwritten_or_bent(train):
    train(*OPTIONS, "--output", "run")
    before = contents("run")
    for argv, message in [
        ([], "run already holds a run: add --resume"),
        (["--resume", "--lr", "0.05"], "began with --lr 0.002, and cannot go on with 0.05"),
        (["--resume", "--model", "lenet"], "began with --model convnet"),
        (["--resume", "--epochs", "2"], "has done 3 epochs, past --epochs 2"),
    ]:
        assert message in train("--output", "run", *argv, status=1)
    with RunFolder(Path("run")).locked():
        assert "in use by a run" in train("--output", "run", "--resume", status=1)
    assert contents("run") == before


def test_a_file_system_without_locks_still_trains(train, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    train("--data=data", "--epochs=1", "--output=run")
    assert Path("run/last.zip").exists()


def test_other_files_are_left_alone(train):
    Path("mine").mkdir()
    Path("mine/settings.json").write_text("{}")
    assert "mine is not empty" in train("--output", "mine", status=1)
    assert "not written by kancil train" in train("--output", "mine", "--resume", status=1)
    assert "Not a directory" in train("--output", "mine/settings.json", status=1)
    assert "typo holds no run" in train("--output", "typo", "--resume", status=1)
    assert "--resume needs --output" in train("--resume", status=2)
    assert (contents("mine"), sorted(os.listdir())) == ({"settings.json": b"{}"}, ["data", "mine"])


def test_a_run_that_saved_no_epoch_may_be_started_again(train):
    assert "diverged" in train(*OPTIONS, "--lr", "1e30", "--output", "run", status=1)
    assert len(epochs(train(*OPTIONS, "--output", "run"))) == 3


def test_a_damaged_run_gets_one_line(train):
    train(*OPTIONS, "--epochs", "1", "--output", "run")
    good = json.loads((path := Path("run/settings.json")).read_text())
    for text, message in [
        ("{", "is not JSON"),
        (" " * (2**24 + 1), "is past the limit of 16 MiB"),
        ('{"kancil_run": 1}', "data is missing"),
        (json.dumps(good | {"kancil_run": 3}), "has version 3, but this Kancil reads 1 to 2"),
        (json.dumps(good | {"batch_size": None}), "batch_size: expected a positive integer"),
    ]:
        path.write_text(text)
        assert f"run/settings.json: {message}" in train("--output", "run", "--resume", status=1)
    path.write_text(json.dumps(good), encoding="utf-8-sig")
    os.truncate("run/last.zip", 1000)
    assert "run/last.zip: truncated" in train("--output", "run", "--resume", status=1)
