"""`mpiexec -n 2 kancil train`."""

import json
import re
from pathlib import Path

import pytest

from checkpoints import bits
from image_files import kancil, write_images  # noqa: F401
from kancil._checkpoint import files
from server.processes import mpiexec

# ruff: noqa: F811

# 27 training images make four steps an epoch; the 9 held-out ones do not divide by two.
OPTIONS = [
    "--data=d",
    "--held-out=0.25",
    "--epochs=2",
    "--batch-size=8",
    "--crop=0.3",
    "--flip",
    "--threads=1",
]
FAULTY = """
import itertools, os, signal, sys
from kancil import _cli, _ranks, model

sys.modules["matplotlib"] = None
signal.signal(signal.SIGINT, signal.default_int_handler)
step, calls = model.Model.__call__, itertools.count(1)

def faulty(net, *args):
    if net.training and next(calls) == 6 and _ranks.world().rank == {rank}:
        {fault}
    return step(net, *args)

model.Model.__call__ = faulty
sys.exit(_cli.main())
"""


def train(*argv, rank=0, fault="pass"):
    done = mpiexec(2, "-c", FAULTY.format(rank=rank, fault=fault), "train", *argv)
    said = [
        line for line in done.stderr.splitlines() if re.match("kancil: (?!warning: no pic)", line)
    ]
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout, said


@pytest.fixture(autouse=True)
def _images(kancil):
    write_images(Path("d"), count=12)


def test_ranks_report_the_saved_model_and_resume_after_a_kill(kancil):
    status, out, said = train(*OPTIONS, "--output=whole")
    assert (status, said) == (0, [])
    assert [out.count(text) for text in ("2 ranks of 1 thread", "Epoch", "(9 of 9)")] == [1, 2, 2]
    alone = json.loads(kancil("eval", "whole", "--checkpoint=last", "--json")[0])
    reported = files.read("whole/last.zip")["__aux__/metrics"][-1]
    assert [alone["loss"], alone["accuracy"]] == pytest.approx(reported[2:], rel=1e-4)

    assert train(*OPTIONS, "--output=run", rank=1, fault="os.kill(os.getpid(), 9)")[0]
    status, out, _ = train("--output=run", "--resume")
    assert (status, "resumed with 1 of 2 epochs done" in out) == (0, True)
    for name in ("last.zip", "best.zip"):
        assert bits(files.read(f"run/{name}")) == bits(files.read(f"whole/{name}"))


@pytest.mark.parametrize(
    ("argv", "rank", "fault", "line"),
    [
        (OPTIONS, 1, "raise OSError('disk gone')", "error: disk gone (on rank 1)"),
        (OPTIONS, 0, "signal.raise_signal(signal.SIGINT)", "interrupted"),
        (["--data=typo"], 0, "pass", "error: typo: No such file or directory"),
    ],
    ids=["error on one", "ctrl-c on one", "error on both"],
)
def test_a_failure_gets_one_line_and_ends_the_job(argv, rank, fault, line):
    status, _, said = train(*argv, rank=rank, fault=fault)
    assert (bool(status), said) == (True, [f"kancil: {line}"])
