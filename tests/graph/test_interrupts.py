"""Ctrl-C at any moment leaves the thread's mode, the model and other threads able to go on."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graph.twins import Run, assert_same, everything
from kancil import autograd, profiler
from kancil._engine import dispatch
from kancil._engine.mode import current


def interrupted(action, at):
    """Raises as the function call of that number starts, as a signal's handler can."""
    calls = itertools.count()

    def hook(frame, event, argument):
        # Closing a generator counts as a call, but Python drops what is raised then.
        if event == "call" and frame.f_code.co_name != "<genexpr>" and next(calls) == at:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        action()
    except KeyboardInterrupt as error:
        return error  # kept, as an interactive session keeps it
    finally:
        sys.setprofile(None)
    return None


def assert_at_rest():
    assert current.scope is dispatch.IMMEDIATE and sys.gettrace() is TRACER
    assert (current.training, current.gradients, current.profiles) == (None, None, ())
    assert not current.reader


TRACER = sys.gettrace()


@pytest.mark.parametrize("block", [autograd.no_grad, autograd.enable_grad, profiler.profile])
def test_a_block_is_always_left(block):
    def action():
        with block():
            pass

    errors = []
    while error := interrupted(action, len(errors)):
        errors.append(error)
        assert_at_rest()
    assert errors


def test_no_grad_decorates_a_function():
    assert autograd.no_grad()(lambda: current.gradients)() is False
    assert_at_rest()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("use_graph", [False, True])
def test_a_step_happens_whole_or_not_at_all(use_graph):
    run = Run(use_graph)
    net, reference = run.compile(), Run().compile()
    batch = run.batch()
    for model in net, reference:
        model(*batch)
    errors = []
    for at in itertools.count(0, 1 if use_graph else 7):
        if not (error := interrupted(lambda: net(*batch), at)):
            break
        errors.append(error)
        assert_at_rest()
        if net.optimizer.step_counter.item() > reference.optimizer.step_counter.item():
            reference(*batch)
        assert_same(everything(net), everything(reference), 1e-4)
    net.eval()
    with ThreadPoolExecutor(1) as pool:
        assert np.isfinite(pool.submit(net, batch[0]).result(30)).all()
    assert len(errors) > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_recording_can_be_interrupted():
    run, errors = Run(True), []
    net, batch = run.compile(), run.batch()
    reference = Run().compile()
    while error := interrupted(lambda: net(*batch), 211 * len(errors)):
        errors.append(error)
        assert_at_rest()
    for _ in range(int(net.optimizer.step_counter.item())):
        reference(*batch)
    assert len(errors) > 10
    assert_same(everything(net), everything(reference), 1e-4)
