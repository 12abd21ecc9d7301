"""What `torch.compile(backend="kancil")` calls for each graph that it captures."""

from __future__ import annotations

import copy
import itertools
import logging
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

from kancil._engine import checks
from kancil._graph.limit import Budget
from kancil.pytorch._nodes import Foreign, Mode, Node, Unsupported, name_of
from kancil.pytorch._plan import Plan, Surroundings
from kancil.pytorch._pure import purify
from kancil.pytorch._segment import Weights
from kancil.pytorch._trace import trace

_log = logging.getLogger("kancil")
_MOST_PLANS = 16  # for each graph
_CHECKPOINTED = 0.5  # of the memory, for a graph with checkpoints: the planner chooses what to drop
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FIXED = (int, float, str, type(None), torch.Size, torch.dtype, torch.device)


class _Reporter:
    def __init__(self, strict: bool) -> None:
        self._strict, self._said = strict, set[str]()

    def __call__(self, what: str) -> None:
        if self._strict:
            raise Unsupported(
                f"kancil: with strict, nothing may stay in PyTorch, but this would: {what}"
            )
        kind = "".join(c for c in what if not c.isdigit())
        if kind not in self._said:
            self._said.add(kind)
            _log.warning("kancil: this stays in PyTorch: %s", what)


def _kind(x: Any) -> object:
    """Calls whose arguments are of the same kinds share a plan."""
    if type(x) in _PLAIN and x.is_cpu and x.layout == torch.strided and not x.is_nested:
        return x.shape, x.stride(), x.dtype, x.requires_grad
    if isinstance(x, _FIXED):
        return repr(x)
    raise Unsupported(
        f"a graph that takes a {type(x).__name__} on {getattr(x, 'device', 'the host')}"
    )


def _span(t: Foreign) -> tuple[int, int]:
    memory = t if t.is_contiguous() else t.untyped_storage()
    return memory.data_ptr(), memory.data_ptr() + (t.nbytes if memory is t else memory.nbytes())


def _overlaps(tensors: Sequence[Foreign], written: Set[int]) -> bool:
    """Whether one that is written shares its memory with another."""
    spans = sorted((*_span(t), i in written) for i, t in enumerate(tensors))
    reach = {False: 0, True: 0}
    for start, end, writes in spans:
        if start < min(end, max(reach.values()) if writes else reach[True]):
            return True
        reach[writes] = max(reach[writes], end)
    return False


class _Compiled(torch.nn.Module):  # type: ignore[misc]
    """A graph, which is planned at the first call with each set of shapes."""

    def __init__(self, module: Any, around: Surroundings) -> None:
        super().__init__()
        self._around = around
        self._plans: OrderedDict[object, Callable[..., Any]] = OrderedDict()
        self._lock = threading.Lock()
        module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))  # Dynamo reads its own
        self._held = _lift_tensors(module)
        inputs = module.graph.find_nodes(op="placeholder")
        self._weights = {i for i, x in enumerate(inputs) if _is_weight(x)}
        # A float that changes from call to call comes in a tensor.
        self._numbers = [i for i, x in enumerate(inputs) if x.users and all(map(_is_item, x.users))]
        for i in self._numbers:
            for item in list(inputs[i].users):
                item.replace_all_uses_with(inputs[i])
                module.graph.erase_node(item)
        module.recompile()
        self._function = module.forward

    def _planned(self, args: Sequence[Any], mode: Mode) -> Callable[..., Any]:
        places = [i for i, x in enumerate(args) if torch.is_tensor(x)]
        numbers = [None if torch.is_tensor(x) else x for x in args]
        structure = []

        def flat(*tensors: Foreign) -> list[Any]:
            given = dict(zip(places, tensors, strict=True))
            leaves, spec = pytree.tree_flatten(
                self._function(*map(given.get, itertools.count(), numbers))
            )
            structure.append(spec)
            return leaves  # type: ignore[no-any-return]

        examples = [args[i] for i in places]
        try:
            pure = purify(trace(flat, examples, mode), [t.requires_grad for t in examples])
        except Unsupported as error:
            return self._eagerly(f"a whole graph, because of {error}")
        for i, x in zip(places, pure.inputs, strict=True):
            if i in self._weights and x not in pure.writes:
                x.meta["weight"] = id(self), i
        plan = Plan(pure, self._around)
        written = {i for i, x in enumerate(pure.inputs) if x in pure.writes}

        def run(*args: Any) -> Any:
            tensors = [args[i] for i in places]
            if written and _overlaps(tensors, written):
                return self._eagerly("a graph that writes to an input whose memory another shares")(
                    *args
                )
            return pytree.tree_unflatten(plan(tensors), structure[0])

        return run

    def _eagerly(self, reason: object) -> Callable[..., Any]:
        self._around.leave(str(reason))
        return self._function  # type: ignore[no-any-return]

    def _find(self, args: Sequence[Any]) -> Callable[..., Any]:
        try:
            key = (mode := Mode.now(), torch.get_num_threads(), *map(_kind, args))
            if torch._C._are_functorch_transforms_active():
                raise Unsupported("a graph under a transform of torch.func")
            if torch.autograd.forward_ad._current_level >= 0:
                raise Unsupported("a graph under forward-mode differentiation")
        except Unsupported as error:
            return self._eagerly(error)
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._planned(args, mode)
                if len(self._plans) > _MOST_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            return self._plans[key]

    def forward(self, *given: Any) -> Any:
        args = [*self._held, *given]
        for i in self._numbers:
            args[i] = args[i].item()
        return self._find(args)(*args)


def _lift_tensors(module: Any) -> list[Foreign]:
    """Makes first inputs of the tensors that it holds, such as an optimizer's states.

    A trace would take them for constants, and really write to them.
    """
    graph, held = module.graph, dict[str, tuple[Node, Foreign]]()
    for node in graph.find_nodes(op="get_attr"):
        if torch.is_tensor(t := operator.attrgetter(node.target)(module)):
            if node.target not in held:
                with graph.inserting_before():
                    held[node.target] = graph.placeholder(f"held_{len(held)}"), t
            node.replace_all_uses_with(held[node.target][0])
            graph.erase_node(node)
    return [t for _, t in reversed(held.values())]


def _is_item(node: Node) -> bool:
    return node.op == "call_method" and node.target == "item"  # type: ignore[no-any-return]


def _is_weight(node: Node) -> bool:
    """A wrong guess costs only time."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or "_parameters_" in node.name or "_buffers_" in node.name


def _call_body(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return body(*args)


def _foreign_part(node: Node) -> str | None:
    """What it is, if a trace would lose its meaning: a custom backward, a hook or a branch."""
    if node.op == "call_method" and node.target in ("register_hook", "retain_grad", "item"):
        return None if _is_item(node) and node.args[0].op == "placeholder" else str(node.target)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        name = name_of(node.target)
        return "a custom autograd.Function" if name == "autograd_function_apply" else name
    return (
        _foreign_part(node.args[0])
        if node.target is operator.getitem
        and isinstance(node.args[0], torch.fx.Node)
        and node.args[0].op == "call_function"
        else None
    )


def _data(t: Foreign) -> Foreign:
    """In the form that a trace follows."""
    return t.data


def _enter_autocast(*settings: Any) -> Any:
    return torch.autocast(*settings).__enter__()


def _exit_autocast(entered: Any) -> None:
    entered.__exit__(None, None, None)


# A trace would note the last two, but not run them.
_TRACEABLE = {
    torch._C._autograd._get_data_attr: _data,
    torch.amp._enter_autocast: _enter_autocast,
    torch.amp._exit_autocast: _exit_autocast,
}


def _make_traceable(module: Any) -> None:
    for node in module.graph.nodes:
        node.target = _TRACEABLE.get(node.target, node.target)
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = getattr(module, node.args[0].target)
            _make_traceable(body)
            if not any(map(_foreign_part, body.graph.nodes)):
                node.target, node.kwargs = _call_body, {}
    module.recompile()


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    options = dict(options or {})
    strict = checks.flag("kancil", "strict", options.pop("strict", False))
    if (limit := options.pop("memory_limit", None)) is not None:
        limit = int(checks.real("kancil", "memory_limit", limit, low=1))
    if options:
        raise ValueError(f"kancil: the options are strict and memory_limit, not {sorted(options)}")
    _make_traceable(module)
    checkpoints = any(node.target is _call_body for node in module.graph.nodes)
    budget = Budget(limit, _CHECKPOINTED if checkpoints else 1)
    around = Surroundings(_Reporter(strict), Weights(), budget)
    foreign = {node: part for node in module.graph.nodes if (part := _foreign_part(node))}
    if not foreign:
        return _Compiled(module, around).forward
    # Odd pieces stay in PyTorch.
    pieces, piece = {}, 0
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            piece += (node in foreign) != piece % 2
        pieces[node] = piece
    whole = split_module(module, module, pieces.__getitem__, keep_original_order=True)
    for index in range(0, piece + 1, 2):
        if part := getattr(whole, f"submod_{index}", None):
            setattr(whole, f"submod_{index}", _Compiled(part, around))
    reason = "; ".join(dict.fromkeys(foreign.values()))

    def run(*args: Any) -> Any:
        around.leave(reason)
        return whole(*args)

    return run
