import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import kancil
from idx_files import write_folder
from kancil import _core, data, device, layer, model, tensor
from kancil._cli import loop, main
from kancil._cli.classify.networks import NETWORKS
from kancil._cli.run_folder import RunFolder
from kancil._ranks import World
from kancil._server.threads import placement

COMMAND = [sys.executable, "-m", "kancil"]


@pytest.fixture
def run(capsys, tmp_path_factory, monkeypatch):
    """Runs the command line in this process, giving its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setattr(RunFolder, "draw", lambda *_: None)

    def run_main(*argv):
        try:
            status = main([str(arg) for arg in argv])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_main


@pytest.fixture
def train(run, tmp_path):
    """Trains successfully on a small, easy IDX folder, giving stdout."""
    write_folder(tmp_path)

    def run_train(*argv):
        status, out, err = run("train", "--data", tmp_path, "--epochs", 2, *argv)
        assert status == 0, err
        return out

    return run_train


def accuracy(out):
    return float(re.match(r"Held-out accuracy: ([\d.]+)%", out.splitlines()[-1])[1])


def losses(out):
    return [float(loss) for loss in re.findall(r"^Epoch .* loss (\S+)", out, re.MULTILINE)]


def assert_one_line(result, status, message):
    assert result[0] == status
    assert re.fullmatch(f"kancil: error: .*{message}.*\n", result[2])


def test_info(run):
    status, out, _ = run("info")
    facts = dict(re.split(r": +", line, maxsplit=1) for line in out.splitlines())
    dev = device.create_cpu_device()
    assert status == 0
    assert facts.pop("CPU")
    assert facts == {
        "Kancil": kancil.__version__,
        "oneDNN": _core.onednn_version(),
        "Instruction set": dev.isa,
        "Threads": f"{dev.threads} ({placement.choice().reason})",
    }


def test_version_and_help(run):
    assert run("--version") == (0, f"kancil {kancil.__version__}\n", "")
    status, out, _ = run("train", "--help")
    assert status == 0
    assert all(name in out for name in NETWORKS)


def test_the_default_run_learns_the_digits_and_logs_plain_lines(tmp_path):
    done = subprocess.run([*COMMAND, "train"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert re.fullmatch(rb"[ -~\n]+", done.stdout)
    assert len(losses(done.stdout.decode())) == 20
    assert accuracy(done.stdout.decode()) >= 98
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [[], ["--eager"], ["--precision", "bfloat16"]], ids=str)
def test_train_learns_an_idx_folder(train, options):
    out = train("--epochs", 6, "--batch-size", 16, "--lr", 0.01, *options)
    assert "129 training and 30 held-out images, 1x16x16, 3 classes" in out
    assert accuracy(out) == 100


@pytest.mark.parametrize("name", NETWORKS)
def test_every_model_trains(train, name):
    side = 16 if name == "lenet" else 4
    out = train("--model", name, "--epochs", 1, "--lr", 0.001, "--image-size", side)
    assert f"Model:  {name}," in out
    assert 0 < losses(out)[0] < 20


def test_train_records_unless_told_otherwise(train, monkeypatch):
    asked, train_epoch = [], loop.train_epoch

    def spy(task, *args):
        asked.append(task.net.graph_mode)
        return train_epoch(task, *args)

    monkeypatch.setattr(loop, "train_epoch", spy)
    recorded, eager = losses(train("--lr", 0.005)), losses(train("--lr", 0.005, "--eager"))
    assert asked == [True, True, False, False]
    assert recorded == pytest.approx(eager, abs=0.01)


def test_the_least_memory_limit_changes_no_loss(run, train, tmp_path):
    refusal = run("train", "--data", tmp_path, "--memory-limit", "1e3")
    assert_one_line(refusal, 1, "the least that would do")
    least = re.search(r"(\d+) bytes", refusal[2])[1]
    assert losses(train("--memory-limit", least)) == losses(train())
    status, _, err = run("train", "--memory-limit", least, "--eager")
    assert status == 2
    assert "--memory-limit needs recorded steps" in err


def test_a_run_repeats_unless_a_hyperparameter_changes(train):
    def first_loss(*options):
        return losses(train("--epochs=1", "--batch-size=32", *options))

    plain = first_loss()
    assert first_loss() == plain
    for option in [
        *("--seed=1", "--lr=0.01", "--momentum=0", "--weight-decay=0.5", "--batch-size=16"),
        *("--optimizer=adamw", "--crop=0.3", "--flip", "--image-size=12"),
    ]:
        assert first_loss(option) != plain, option


def test_threads_and_precision_reach_the_device(train, monkeypatch):
    asked, create = [], device.create_cpu_device
    monkeypatch.setattr(device, "create_cpu_device", lambda **kw: asked.append(kw) or create(**kw))
    assert ", 1 thread\n" in train("--threads", 1, "--precision", "bfloat16")
    assert asked[0] == {"threads": 1, "precision": "bfloat16"}


def test_a_short_epoch_gets_the_statistics_of_its_images(training):
    images = np.random.default_rng(0).normal(50, 3, (12, 2, 4, 4))
    net, dev = model.Model(), device.create_cpu_device()
    net.norm = layer.BatchNorm2d(momentum=0.1)
    net.forward = lambda x: net.norm(x)
    batches = data.Batches(data.ArrayDataset(images, [0] * 12), 12, train=True)
    net.forward(tensor.from_numpy(next(iter(batches))[0]))
    loop.settle_statistics(net, batches, dev, World())
    assert batches.epoch == 1
    np.testing.assert_allclose(net.norm.running_mean, images.mean(axis=(0, 2, 3)), rtol=1e-4)
    np.testing.assert_allclose(net.norm.running_var, images.var(axis=(0, 2, 3), ddof=1), rtol=1e-4)


def test_learning_rates_rise_and_fall():
    assert list(loop.learning_rates(9, 10)) == pytest.approx([4.5, 9, 8, 7, 6, 5, 4, 3, 2, 1])
    assert list(loop.learning_rates(9, 1)) == [9]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "required: COMMAND"),
        ("fit", "invalid choice: 'fit'"),
        ("train --epoch 3", "unrecognized arguments: --epoch"),
        ("train --epochs 0", "--epochs: expected a positive integer, got '0'"),
        ("train --batch-size 1.5", "--batch-size: expected a positive integer"),
        ("train --threads -2", "--threads: expected a positive integer"),
        ("train --lr nan", "--lr: expected a positive number"),
        ("train --lr 0,1", "--lr: expected a positive number, got '0,1'"),
        ("train --momentum 1", "--momentum: expected a number from 0 to below 1"),
        ("train --weight-decay inf", "--weight-decay: expected"),
        ("train --data=", "--data: expected a name, got ''"),
        ("train --pretrained=", "--pretrained: expected a name"),
        ("train --output=", "--output: expected a name"),
        ("train --seed -1", "--seed: expected"),
        ("train --model vgg", "'vgg'.*resnet18"),
        ("train --precision half", "'half'.*bfloat16"),
    ],
)
def test_a_bad_option_gets_one_line(run, argv, message):
    assert_one_line(run(*argv.split()), 2, message)


def test_bad_data_gets_one_line(run, tmp_path):
    def train_on(path):
        return run("train", "--data", path)

    assert_one_line(train_on(tmp_path / "nowhere"), 1, "nowhere: No such file or directory")
    assert_one_line(train_on(tmp_path), 1, "has no IDX files, no .npy files, and no subfolder")
    write_folder(tmp_path, classes=1)
    assert_one_line(train_on(tmp_path), 1, "at least two classes")
    images = tmp_path / "train-images-idx3-ubyte"
    assert_one_line(train_on(images), 1, "ubyte: is not a folder")
    images.write_bytes(images.read_bytes()[:100])
    assert_one_line(train_on(tmp_path), 1, "train-images-idx3-ubyte: truncated")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--model lenet", "lenet cannot train on 1x8x8 images"),
        ("--lr 1e30", "training diverged.*lower --lr"),
    ],
)
def test_a_run_that_cannot_work_gets_one_line(run, argv, message):
    assert_one_line(run("train", *argv.split()), 1, message)


def test_a_warning_gets_one_line():
    done = subprocess.run(
        [*COMMAND, "train", "--epochs", "1", "--precision", "bfloat16"],
        env={**os.environ, "ONEDNN_MAX_CPU_ISA": "SSE41"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0
    assert re.fullmatch("kancil: warning: .*float32.*\n", done.stderr)


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda process: process.send_signal(signal.SIGINT), 130, b"kancil: interrupted\n"),
        (lambda process: process.stdout.close(), 141, b""),
    ],
    ids=["ctrl-c", "closed pipe"],
)
def test_a_stopped_run_ends_without_a_traceback(stop, status, message):
    with subprocess.Popen(
        [*COMMAND, "train", "--epochs", "500"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline().startswith(b"Data:")
        stop(process)
        assert (process.stderr.read(), process.wait()) == (message, status)
