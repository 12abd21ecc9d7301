"""Holds a compiled function to the same one in eager PyTorch, in float64."""

import copy
import logging

import pytest

torch = pytest.importorskip("torch")
from torch.utils import _pytree as pytree  # noqa: E402


def compiled(function, strict=True, **given):
    torch._dynamo.reset()
    return torch.compile(function, backend="kancil", options={"strict": strict}, **given)


def noise(*shape, grad=True):
    return torch.randn(shape).requires_grad_(grad)


def widened(x):
    if isinstance(x, torch.nn.Module):
        return copy.deepcopy(x).double()
    if not torch.is_tensor(x):
        return x
    return (
        x.detach()
        .to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        .requires_grad_(x.requires_grad)
    )


def tensors_in(result):
    return [t for t in pytree.tree_leaves(result) if torch.is_tensor(t)]


def error(actual, expected):
    """Relative, in the L2 norm, of all the tensors as one vector."""
    a, b = (torch.cat([t.detach().double().flatten() for t in ts]) for ts in (actual, expected))
    torch.testing.assert_close(a[~b.isfinite()], b[~b.isfinite()], equal_nan=True)
    a, b = a[b.isfinite()], b[b.isfinite()]
    return float((a - b).norm() / b.norm().clamp(min=1e-6))


def assert_close(actual, expected, tolerance=1e-4, what=""):
    assert (actual is None) == (expected is None), what
    if actual is not None:
        assert (actual.shape, actual.requires_grad) == (expected.shape, expected.requires_grad), (
            what
        )
        assert actual.dtype == expected.dtype or actual.is_floating_point(), what
        assert error([actual], [expected]) <= tolerance, what


def pull(result):
    """Backward, from a weighted sum of the results."""
    draws = torch.Generator().manual_seed(1)
    ys = [y for y in tensors_in(result) if y.requires_grad]
    dys = [torch.randn(y.shape, generator=draws, dtype=torch.float32).to(y.dtype) for y in ys]
    torch.autograd.backward(ys, dys)


def agrees(function, *args, strict=True, tolerance=1e-4):
    """In its results, its arguments afterwards and their gradients, and a module's states."""
    twin, wide = widened(function), list(map(widened, args))
    ours, expected = compiled(function, strict, fullgraph=strict)(*args), twin(*wide)
    assert pytree.tree_structure(ours) == pytree.tree_structure(expected)
    for i, pair in enumerate(zip(tensors_in(ours), tensors_in(expected), strict=True)):
        assert_close(*pair, tolerance, f"result {i}")
    pull(ours), pull(expected)
    held = [
        tensors_in([xs, f.state_dict(keep_vars=True) if isinstance(f, torch.nn.Module) else ()])
        for f, xs in ((function, args), (twin, wide))
    ]
    for i, (a, b) in enumerate(zip(*held, strict=True)):
        assert_close(a, b, tolerance, f"tensor {i}")
        assert_close(a.grad, b.grad, tolerance, f"gradient {i}")
    return ours


def stayed(caplog):
    return [
        r.getMessage()
        for r in caplog.records
        if r.name == "kancil" and r.levelno == logging.WARNING
    ]
