"""Data-parallel training, under a real mpiexec."""

import os
import sys

import numpy as np
import pytest

from graph.twins import arrays, assert_same
from kancil import opt
from server import job
from server.processes import mpiexec, run


def results(count, function, folder, **options):
    done = mpiexec(count, "-m", "server.job", function, folder, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return [dict(np.load(folder / f"{rank}.npz")) for rank in range(count)]


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_match_one_process_on_the_whole_batch(tmp_path, count):
    first, *others = results(count, "training", tmp_path)
    assert_same(first, arrays(job.training()), 1e-5)
    for other in others:
        assert_same(other, first)


def test_ranks_of_unequal_size_are_weighed_by_their_counts(tmp_path):
    found = results(3, "unequal", tmp_path)
    x = np.array([1.0, 2, 3, 10])
    y, dy = (x - 4) / np.sqrt(12.5 + 1e-5), x**2
    dx = (dy - dy.mean() - y * (dy * y).mean()) / np.sqrt(12.5 + 1e-5)
    for name, wanted in (("/y", y), ("/dx", dx)):
        np.testing.assert_allclose(
            np.concatenate([r[name][:, 0] for r in found]), wanted, atol=1e-5
        )
    for rank in found:
        np.testing.assert_allclose([rank["/mean"], rank["/variance"] * 3 / 4], [[4], [12.5]], 1e-6)


def test_sums_by_hand_and_a_parameter_outside_any_model(tmp_path):
    for rank in results(2, "by_hand", tmp_path):
        assert all((rank[name] == 3).all() for name in ("/a", "/b", "/c"))
        assert rank["/w"] == 5 - (1 + 3) / 2


def test_unbound_ranks_take_separate_cpus(tmp_path):
    alone = job.placement()
    if alone["threads"] < 2:
        pytest.skip("needs two cores")
    first, second = results(2, "placement", tmp_path)
    assert sorted([*first["/cpus"], *second["/cpus"]]) == sorted(os.sched_getaffinity(0))
    assert first["/threads"] + second["/threads"] <= alone["threads"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "cannot become"),
        ("exits", "rank 1 has exited"),
        ("finishes", "rank 1 has exited"),
        ("killed", "about to fail"),
        ("interrupted", "KeyboardInterrupt"),
        ("diverges", "out of step"),
    ],
)
def test_one_failing_rank_ends_the_job(tmp_path, how, message):
    done = mpiexec(2, "-m", "server.job", "failing", tmp_path, how)
    assert done.returncode != 0
    assert message in done.stdout + done.stderr


def test_ranks_that_mpi_does_not_join_are_refused():
    code = "from kancil import opt; opt.DistOpt()"
    launched = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("LOCAL_SIZE", "LOCAL_RANK")}
    done = run(sys.executable, "-c", code, OMPI_COMM_WORLD_SIZE="2", **launched)
    assert done.returncode != 0
    assert "2 ranks were launched, but MPI sees 1" in done.stderr


def test_without_a_launcher_it_is_a_world_of_one():
    d = opt.DistOpt(opt.SGD(0.5))
    assert (d.world_size, d.global_rank, d.local_rank) == (1, 0, 0)
    assert hasattr(d, "communicator")
    assert "mpi4py.MPI" not in sys.modules
    d.lr = 0.25
    assert d.opt.lr_value.item() == 0.25
    with pytest.raises(ValueError, match=r"world_size=4.*world of 1"):
        opt.DistOpt(world_size=4)
    with pytest.raises(NotImplementedError, match="backward_and_update"):
        d.backward_and_sparse_update(None)
