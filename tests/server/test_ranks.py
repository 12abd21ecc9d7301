"""Data-parallel training, under a real mpiexec."""

import os
import subprocess
import sys

import numpy as np
import pytest

from graph.twins import arrays, assert_same
from kancil import opt
from kancil._server import processes as host
from kancil._server.launch import Launch
from server import job
from server.processes import environment, mpiexec, python, run


def results(count, function, folder, *arguments, **options):
    done = mpiexec(count, "-m", "server.job", function, folder, *arguments, **options)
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


def test_far_from_zero_synchronized_statistics_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    found = results(3, "offset", tmp_path)
    for mean in (0, 1000):
        x, dy = (torch.tensor(a).double() for a in job.offset_batch(mean))
        norm = torch.nn.BatchNorm2d(3, momentum=0.25).double()
        y = norm(x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], dy)
        wanted = [y.detach(), *gradients, norm.running_mean, norm.running_var]
        joins = [np.concatenate] * 2 + [sum] * 2 + [lambda parts: parts[1]] * 2
        for i, (join, right) in enumerate(zip(joins, wanted, strict=True)):
            error = join([rank[f"/{mean}/{i}"] for rank in found]) - right.numpy()
            assert np.linalg.norm(error) <= 1e-4 * np.linalg.norm(right.numpy()), (mean, i)


@pytest.mark.parametrize(("count", "function"), [(3, "ragged"), (2, "late"), (2, "nested")])
def test_ranks_stay_identical(tmp_path, count, function):
    first, *others = results(count, function, tmp_path)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("function", ["gans", "uneven", "carrying", "contained"])
def test_two_updates_unequal_batches_and_carried_state_match_one_process(tmp_path, function):
    first, second = results(2, function, tmp_path)
    assert_same(first, arrays(getattr(job, function)()), 1e-5)
    assert_same(second, first)


def test_ranks_that_drift_apart_are_told(tmp_path):
    for rank in results(2, "drifting", tmp_path, tmp_path):
        assert "made 1 to 2 updates" in str(rank["/skips"])
        assert all("fc.b differs" in str(rank[name]) for name in ("/slows", "/loads"))
        assert all("conv.W differs" in str(rank[name]) for name in ("/edits", "/edits twice"))
        assert rank["/all load"] == rank["/restores"] == ""


def test_unequal_batches_are_refused_where_the_loss_cannot_be_weighed(tmp_path):
    for rank in results(2, "unclear", tmp_path):
        assert len(rank) == 2 * len(job.UNCLEAR)
        assert all("batches differ in size" in str(error) for error in rank.values())


def test_ranks_with_one_seed_draw_their_own_masks_and_the_same_weights(tmp_path):
    first, second = results(2, "masks", tmp_path)
    for name in first:
        assert np.array_equal(first[name], second[name]) == ("common" in name), name


@pytest.mark.parametrize("function", ["resumed", "carrying_on"])
def test_a_checkpoint_loaded_on_rank_0_alone_is_given_to_all(tmp_path, function):
    for rank in results(2, function, tmp_path, tmp_path):
        by_all, by_first = ({k[2:]: v for k, v in rank.items() if k[1] == i} for i in "12")
        assert_same(by_first, by_all)


def test_a_forked_child_leaves_the_job_alone(tmp_path):
    _, rank = results(2, "forking", tmp_path)
    assert (rank["/statuses"].tolist(), rank["/sum"]) == ([0, 1, 1], 2)


def test_a_launcher_that_does_not_tell_the_size_still_joins_the_ranks(tmp_path):
    for rank in results(2, "by_hand", tmp_path, options=["-pmi-port"]):
        assert (rank["/a"] == 3).all()


@pytest.mark.parametrize("how", ["before MPI", "in MPI"])
def test_a_rank_that_fails_before_it_joins_ends_the_job(tmp_path, how):
    done = mpiexec(2, "-m", "server.job", "failing_early", tmp_path, how)
    assert done.returncode != 0
    assert "no data" in done.stderr


@pytest.mark.parametrize("exits", [True, False])
def test_a_rank_with_empty_maps_counts_as_joining_only_if_it_lives_on(monkeypatch, exits):
    files = {(0, "comm"): "hydra_pmi_proxy", (1, "maps"): "/mpi4py/MPI.so", (2, "maps"): ""}
    seen = iter([[[1], [2]]] * 3)
    monkeypatch.setattr(host, "launcher", lambda job: 0)
    monkeypatch.setattr(host, "_read", lambda pid, name: files[pid, name])
    monkeypatch.setattr(host, "_families", lambda job: next(seen, [[1]] if exits else [[1], [2]]))
    assert host.await_neighbours(Launch(2, 0, 2)) is not exits


SLURM = {
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_NODEID": "0",
    "PMIX_RANK": "0",
}


def typed(text, *command, stdin=None, **variables):
    options = {"env": environment(**variables), "capture_output": True, "text": True}
    return subprocess.run(command, input=text, stdin=stdin, timeout=99, **options)


def test_importing_in_a_jobs_environment_changes_nothing():
    lines = "import sys, kancil\ntypo\nprint(sys.excepthook is sys.__excepthook__)\n"
    done = typed(lines, sys.executable, "-i", **SLURM)
    assert (done.returncode, done.stdout) == (0, "True\n")
    assert run(sys.executable, "-c", "import kancil; typo", **SLURM).returncode == 1


def test_a_command_typed_into_sruns_shell_is_no_rank():
    code = "from kancil import opt, device; print(opt.DistOpt().world_size, device.default_device)"
    keys, terminal = os.openpty()
    with open(keys, "w") as keyboard, open(terminal) as stdin:
        print(f"{sys.executable} -c '{code}'; exit", file=keyboard, flush=True)
        done = typed(None, "bash", stdin=stdin, **SLURM)
    assert done.stdout.strip() == python(code), done.stderr


def test_a_script_piped_into_sruns_shells_is_a_rank():
    code = "from kancil import opt; opt.DistOpt()"
    slurm = {name: value for name, value in SLURM.items() if name.startswith("SLURM")}
    done = typed(f"{sys.executable} -c '{code}'\nexit\n", "bash", **slurm)
    assert "2 ranks were launched, but MPI sees 1" in done.stderr


def test_unbound_ranks_take_separate_cpus(tmp_path):
    alone = int(python("from server import job; print(job.placement()['threads'])"))
    if alone < 2:
        pytest.skip("needs two cores")
    first, second = results(2, "placement", tmp_path)
    assert sorted([*first["/cpus"], *second["/cpus"]]) == sorted(os.sched_getaffinity(0))
    assert first["/threads"] + second["/threads"] <= alone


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
    code = "import sys; from kancil import opt; opt.DistOpt(); print('mpi4py' in sys.modules)"
    assert python(code) == "False"
    d.lr = 0.25
    assert d.opt.lr_value.item() == 0.25
    with pytest.raises(ValueError, match=r"world_size=4.*world of 1"):
        opt.DistOpt(world_size=4)
    with pytest.raises(NotImplementedError, match="backward_and_update"):
        d.backward_and_sparse_update(None)
