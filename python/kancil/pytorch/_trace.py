"""Traces a function of PyTorch's tensors into a graph of ATen ops, on fakes of those tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from kancil.pytorch._nodes import Foreign, Mode, Unsupported, name_of
from kancil.pytorch._translate import TABLE


class _Composites(dict[Any, Any]):
    """Ops without a translation that PyTorch itself defines, gradient and all, by other ops."""

    def __contains__(self, op: Any) -> bool:
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return (
            op.namespace == "aten"
            and name_of(op) not in TABLE
            and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        )

    def __missing__(self, op: Any) -> Any:
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


class _Untraced(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Catches what a trace would lose."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.Tensor.register_hook:
            raise Unsupported("a backward hook")
        if op == torch.Tensor.data.__set__:
            raise Unsupported("an assignment to `.data`")
        if op == torch.Tensor.data.__get__:
            return args[0].detach()
        return op(*args, **kwargs or {})


def _fake(t: Foreign) -> Foreign:
    """It shares no memory, and is no leaf, so that it may be written."""
    reach = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True) if n) + 1
    memory = torch.empty(reach, dtype=t.dtype, device="cpu", requires_grad=t.requires_grad)
    return (memory.clone() if t.requires_grad else memory).as_strided(t.shape, t.stride())


def _check_gradients(results: Sequence[Any]) -> None:
    """A trace passes through the forward of a custom Function, and would lose its backward."""
    seen = {t.grad_fn for t in results if torch.is_tensor(t)} - {None}
    waiting = list(seen)
    while waiting:
        if isinstance(node := waiting.pop(), torch.autograd.function.BackwardCFunction):
            raise Unsupported(f"the autograd.Function {node.name().removesuffix('Backward')}")
        fresh = {earlier for earlier, _ in node.next_functions} - seen - {None}
        seen |= fresh
        waiting += fresh


@contextmanager
def _same_autocast_depth() -> Iterator[None]:
    """A trace may end inside an autocast, and PyTorch drops its cast weights only at depth 0."""
    depth = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        while torch.autocast_decrement_nesting() >= depth:
            pass


@contextmanager
def _unlogged() -> Iterator[None]:
    """Fakes log each error that they raise, and an export tries many shapes that must fail."""
    log = logging.getLogger("torch._subclasses.fake_tensor")

    def keeps(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)


def trace(function: Callable[..., Sequence[Any]], tensors: Sequence[Foreign], mode: Mode) -> Any:
    """A GraphModule, before any decomposition that Kancil does not need. Each op has its Mode."""

    def noting_modes(*fakes: Foreign) -> Sequence[Any]:
        get_proxy_mode().decomposition_table = _Composites()
        tracer = get_proxy_mode().tracer
        create = tracer.create_node

        def create_node(*args: Any, **kwargs: Any) -> Any:
            node = create(*args, **kwargs)
            node.meta["mode"] = Mode.now()
            return node

        tracer.create_node = create_node
        with _Untraced():
            results = function(*fakes)
        if Mode.now() != mode:
            raise Unsupported(
                "a change of the gradient mode or of autocast that outlasts the graph"
            )
        _check_gradients(results)
        return results

    try:
        with (
            _same_autocast_depth(),
            _unlogged(),
            torch.inference_mode(False),
            torch.enable_grad(),
            # The caller's hooks, such as those of a checkpoint, must not count the fakes.
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None),
        ):
            with (faking := FakeTensorMode(allow_non_fake_inputs=True)):
                fakes = [_fake(t) for t in tensors]
            with (
                faking,
                torch.set_grad_enabled(mode.gradients),
                torch.autocast(
                    "cpu", mode.autocast, mode.autocast is not None, cache_enabled=False
                ),
            ):
                tracer = make_fx(noting_modes, tracing_mode="real", pre_dispatch=True)
                return tracer(*fakes)
    except Unsupported:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Unsupported(f"a graph that PyTorch cannot trace without values ({cause})") from error
