"""Runs one call in Kancil and compares its output and gradients with the oracle's."""

import functools
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np

import oracle
from kancil import _debug, autograd, device, model, tensor
from oracle.bound import WINOGRAD_TOLERANCE

from . import signals
from .calls import sample_dy, widened

THREADS = int(os.environ.get("KANCIL_TEST_THREADS", 0)) or None
PRECISION = os.environ.get("KANCIL_TEST_PRECISION", "float32")


@functools.cache
def get_device(kernels="auto", threads=THREADS, precision="float32"):
    return device.create_cpu_device(threads=threads, precision=precision, kernels=kernels)


@functools.lru_cache(256)
def guarded_device(kernels="auto", threads=THREADS, precision="float32", winograd=0):
    """Its buffers start as NaN, and a kernel that strays outside one ends the process."""
    with mock.patch.dict(os.environ, KANCIL_GUARD_PAGES="1", KANCIL_FORCE_WINOGRAD=str(winograd)):
        return device.create_cpu_device(
            threads=threads, precision=precision, kernels=kernels, cache_capacity=32
        )


def place(values, dev=None, layout="plain"):
    """A leaf tensor that holds `values` in the given physical layout."""
    return _debug.arranged(tensor.from_numpy(np.asarray(values), dev or get_device()), layout)


def run_python(script, **environment):
    """The output of a script that needs a process of its own."""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@dataclass(frozen=True)
class Setting:
    """All that must not change an op's result."""

    kernels: str = "auto"
    #: The layout of dy, then of each argument; the last one serves for any that remain.
    layouts: tuple = ("plain",)
    seed: int = 0
    #: The positions of the arguments to differentiate, or None for all.
    wanted: tuple | None = None
    #: Whether to hand the results on to other kernels too.
    consume: bool = False
    threads: int | None = THREADS
    precision: str = PRECISION
    #: Whether buffers have guard pages, and signals arrive.
    hostile: bool = False
    #: If positive, and `hostile`, it picks one of Winograd's transforms wherever there are any.
    winograd: int = 0

    def place(self, values, position=0):
        layout = self.layouts[min(position + 1, len(self.layouts) - 1)]
        arguments = self.kernels, self.threads, self.precision
        dev = guarded_device(*arguments, self.winograd) if self.hostile else get_device(*arguments)
        return place(values, dev, layout)


class Inference(model.Model):
    """A function of one tensor, recorded in eval mode."""

    def __init__(self, function):
        super().__init__()
        self._function = function
        self.graph(True)
        self.eval()

    def forward(self, x):
        return self._function(x)


#: In bfloat16, their gradients pass through several rounded values, each off by up to 2**-8.
#: PyTorch's err as much on the same inputs: up to 2% for pow.
_ROUNDED_PARTWAY = ("div", "pow", "reciprocal")


def check(row, call, setting):
    """Returns the trace of the forward and backward pass."""
    rng = np.random.default_rng(setting.seed)
    values = call.sample(rng, setting.precision)
    expected = row.reference(*widened(values), **call.options)
    dy_values = sample_dy(expected, rng, setting.precision)
    expected_gradients = None if row.recorded else expected.pullback(oracle.terms(dy_values))

    tensors = {i: setting.place(v, i) for i, v in enumerate(values) if isinstance(v, np.ndarray)}
    dy = setting.place(dy_values, -1)
    first, *rest = (tensors.get(i, v) for i, v in enumerate(values))
    autograd.training = row.training
    with _debug.trace() as steps, signals.arriving() if setting.hostile else nullcontext():
        if row.recorded:
            y = Inference(lambda x: row.run(x, *rest, **call.options))(first)
            wanted = gradients = ()
        else:
            wanted = setting.wanted or call.differentiable()
            with autograd.enable_grad():
                y = row.run(first, *rest, **call.options)
                gradients = autograd.grad(y, [tensors[i] for i in wanted], dy)

    tolerance = backward = oracle.TOLERANCE[setting.precision]
    if setting.precision == "bfloat16" and row.name.startswith(_ROUNDED_PARTWAY):
        backward = 2.5e-2
    if setting.precision == "float32" and any("winograd" in s.implementation for s in steps):
        assert setting.kernels == "auto"
        tolerance = WINOGRAD_TOLERANCE
        # An activation's slope can magnify the forward error before the gradients add their own.
        if not call.options.get("activation"):
            backward = WINOGRAD_TOLERANCE
    ran = ", ".join(s.implementation for s in steps if s.kernel != "reorder")

    def compare(actual, reference, what, tolerance=tolerance):
        assert actual.shape == reference.value.shape, f"{what} has shape {actual.shape}"
        oracle.assert_close(tensor.to_numpy(actual), reference, tolerance, f"{what} [{ran}]")
        if setting.consume:
            _check_as_input(actual, setting.precision, what)

    compare(y, expected.output, "output")
    for i, gradient in zip(wanted, gradients, strict=True):
        compare(gradient, expected_gradients[i], f"gradient of argument {i}", backward)
    for i, argument in tensors.items():
        if i in expected.updates:
            compare(argument, expected.updates[i], f"updated argument {i}")
        else:
            assert np.array_equal(tensor.to_numpy(argument), values[i]), f"argument {i} changed"
    assert np.array_equal(tensor.to_numpy(dy), dy_values), "dy changed"
    return steps


def _check_as_input(t, precision, what):
    """Finds rubbish in the padding of a blocked layout, which `to_numpy` skips over."""
    values = tensor.to_numpy(t).astype(np.float64)
    if not 3 <= values.ndim <= 5 or values.size == 0:
        return
    tolerance = oracle.TOLERANCE[precision]
    W = np.ones((2, values.shape[1]) + (1,) * (values.ndim - 2))
    mixed = tensor.to_numpy(autograd.conv(t, place(W, t.device)))
    oracle.assert_close(
        mixed, oracle.convolution.conv(values, W).output, tolerance, f"conv({what})"
    )
    total = tensor.to_numpy(autograd.reduce_sum(t))
    oracle.assert_close(total, oracle.terms(values).sum(), tolerance, f"reduce_sum({what})")
