"""The profiler's records, its table and trace, and SINGA's way to it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from graph.twins import Run, assert_same
from kancil import _debug, autograd, profiler, tensor


def step(kernel, seconds, implementation="kancil:direct", flops=0):
    return profiler.Step(kernel, implementation, ((2, 3),), ("plain",), flops, 10**6, 1, seconds, 7)


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_profile_holds_each_kernel_in_order_and_changes_no_result(use_graph):
    plain, watched = Run(use_graph), Run(use_graph)
    plain.train(plain.compile(), 2)
    net = watched.compile()
    with profiler.profile() as profile:
        watched.train(net, 2)
    assert_same(watched.log(), plain.log())
    wanted = ["conv", "norm", "cross_entropy", "norm_backward", "conv_backward_weights"]
    assert [s.kernel for s in profile.steps if s.kernel in wanted] == wanted * 2
    assert sum(s.kernel == "sgd" for s in profile.steps) == 2 * len(net.get_params())
    for earlier, later in zip(profile.steps, profile.steps[1:], strict=False):
        assert earlier.start <= earlier.start + earlier.seconds <= later.start + 1e-6


def test_a_step_counts_its_arithmetic_and_bytes():
    a, b = tensor.ones((4, 5)), tensor.ones((5, 6))
    x, W = tensor.ones((2, 4, 7)), tensor.ones((6, 2, 3))
    with profiler.profile() as profile:
        a @ b
        autograd.conv(x, W, group=2)
    product, conv = (s for s in profile.steps if s.kernel != "reorder")
    assert (product.shapes, product.flops, product.bytes) == (((4, 5), (5, 6)), 240, 4 * 74)
    assert conv.flops == 2 * (2 * 6 * 5) * (2 * 3)


def test_profiles_nest_and_see_only_their_own_thread_and_block():
    x = tensor.ones((3,))
    with profiler.profile() as outer, ThreadPoolExecutor(1) as pool:
        pool.submit(autograd.exp, x).result()
        with profiler.profile() as inner:
            x + x
        autograd.exp(x)
    x + x
    assert [s.kernel for s in outer.steps] == ["binary", "unary"]
    assert inner.steps == outer.steps[:1]


def test_the_table_sums_ranks_and_marks():
    profile = profiler.Profile()
    assert "0 kernel runs" in profile.table()
    slow = step("conv", 0.003, "onednn:convolution:ref:any", flops=6e6)
    profile.steps = [step("reorder", 0.002), slow, slow]
    header, first, second, total = (line.split() for line in profile.table().splitlines())
    assert header == ["ms", "%", "runs", "GFLOP/s", "GB/s", "kernel"]
    assert first == ["6.000", "75.0", "2", "2", "0.3", "conv", "2x3", slow[1], "[fallback]"]
    assert (second[:4], second[-1]) == (["2.000", "25.0", "1", "0.5"], "[reorder]")
    assert total[0] == "8.000"
    assert "reorder" not in profile.table(limit=1)


def test_the_chrome_trace_has_an_event_for_each_step(tmp_path):
    x = _debug.arranged(tensor.ones((2, 3, 4, 4)), "blocked16")
    with profiler.profile() as profile:
        autograd.exp(x.reshape(-1))
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["cat"]) for e in events] == [("reorder", "reorder"), ("unary", "compute")]
    for event, s in zip(events, profile.steps, strict=True):
        assert (event["ph"], event["ts"], event["dur"]) == ("X", s.start * 1e6, s.seconds * 1e6)
        assert event["args"]["implementation"] == s.implementation


@pytest.mark.parametrize("use_graph", [False, True])
def test_singas_calls_print_the_table_without_the_skipped_steps(use_graph, capsys):
    run = Run(use_graph)
    net = run.compile()
    run.dev.PrintTimeProfiling()
    assert "SetVerbosity" in capsys.readouterr().out
    run.dev.SetVerbosity(1)
    run.dev.SetSkipIteration(2)
    run.train(net, 5)
    run.dev.SetVerbosity(0)
    run.train(net, 1)
    run.dev.PrintTimeProfiling()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if " conv " in line)
    assert line.split()[2] == "3"
