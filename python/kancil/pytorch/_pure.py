"""Rewrites a traced graph so that nothing in it is written in place.

Tensors that share memory have one root. A write makes a new value of the root, and the root's
other views are taken again when they are next read.
"""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from kancil.pytorch import _stand_ins
from kancil.pytorch._nodes import (
    Foreign,
    Mode,
    Node,
    Unsupported,
    example,
    examples,
    has_tag,
    in_pytorch,
    is_random,
    memory_order,
    name_of,
    named_arguments,
)
from kancil.pytorch._translate import TABLE

aten = torch.ops.aten
# Each op has its mode, and has been checked against its inputs.
_NEEDLESS = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_assert_tensor_metadata")
# A tensor's strides may differ here, and it may be a view where it was none.
_PLAINER = {aten.view.default: aten.reshape.default, aten.detach_.default: aten.detach.default}


@dataclass
class Pure:
    """Its nodes are `differentiable` or not, and PyTorch must take the views that are `shared`.

    `outputs` may hold other things than nodes.
    """

    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[Node, Foreign] = field(default_factory=dict)
    writes: dict[Node, Node] = field(default_factory=dict)  # the last value of each changed input
    statistics: set[Node] = field(default_factory=set)  # which PyTorch changes without a version
    views: list[Node] = field(default_factory=list)  # for outputs that must share their memory
    outputs: list[Any] = field(default_factory=list)


def _storage(t: Foreign) -> int:
    return t.untyped_storage()._cdata  # type: ignore[no-any-return]


def _place(t: Foreign) -> object:
    steps = [step for n, step in zip(t.shape, t.stride(), strict=True) if n > 1]
    return t.shape, steps, t.storage_offset(), t.dtype


class _Rewriting:
    def __init__(self, module: Any) -> None:
        self.module, self.graph, self.pure = module, torch.fx.Graph(), Pure()
        self.now: dict[Node, Any] = {}  # each old node's new one, or a list of them
        self.parents: dict[Node, Node] = {}  # of views
        self.roots: dict[Node, Node] = {}
        self.versions: Counter[Node] = Counter()  # of a root, or the one that a view was taken of
        self.first: dict[Node, Node] = {}  # each input's new node

    def emit(self, op: Any, args: Any, kwargs: Any, value: Any, mode: Mode, **meta: Any) -> Any:
        """A node, or one for each result. Work on constants alone is done now."""
        node = self.graph.call_function(op, tuple(args), dict(kwargs))
        constants = self.pure.constants
        node.meta.update(val=value, mode=mode, **meta)
        floats = any(t.is_floating_point() or t.is_complex() for t in examples(node))
        follows = any(x.meta["differentiable"] for x in node.all_input_nodes)
        detaches = name_of(op) == "detach"
        node.meta["differentiable"] = mode.gradients and floats and follows and not detaches
        own = getattr(op, "namespace", "aten") == "aten"  # another library's op may have effects
        if own and not is_random(node) and all(x in constants for x in node.all_input_nodes):
            constants[node] = in_pytorch(node, constants)
            if "empty" in name_of(op):
                constants[node].zero_()
        else:
            self.pure.nodes.append(node)
        if isinstance(value, list | tuple):
            return [
                self.emit(operator.getitem, (node, i), {}, v, mode) for i, v in enumerate(value)
            ]
        return node

    def again(self, old: Node, **meta: Any) -> Any:
        op = old.target
        if op is operator.getitem:
            return self.read(old.args[0])[old.args[1]]
        args, kwargs = torch.fx.map_arg((old.args, old.kwargs), self.read)
        if name_of(op).startswith("new_") or name_of(op).endswith("_like"):  # they read no value
            t = example(old.args[0])
            form = (t.shape, t.stride()), {"dtype": t.dtype}
            args = self.emit(aten.empty_strided.default, *form, t, old.meta["mode"]), *args[1:]
        op = _PLAINER.get(op, op)
        return self.emit(op, args, kwargs, example(old), old.meta["mode"], **meta)

    def read(self, old: Node) -> Any:
        root = self.roots[old]
        if old not in self.now or self.versions[old] != self.versions[root]:
            same = old.target is not operator.getitem and self.is_write(old)
            self.now[old] = self.read(self.parents[old]) if same else self.again(old)
            self.versions[old] = self.versions[root]
        return self.now[old]

    def is_write(self, old: Node) -> bool:
        schema = getattr(old.target, "_schema", None)
        return bool(schema and schema.is_mutable) and not has_tag(old.target, "inplace_view")

    def lineage(self, old: Node) -> list[Node]:
        """The views from its root down to it."""
        chain = []
        while old in self.parents:
            chain.append(old)
            old = self.parents[old]
        return chain[::-1]

    def write(self, target: Node, new: Node) -> None:
        root, mode = self.roots[target], new.meta["mode"]
        whole, part, before = example(root), example(target), self.read(root)
        hidden = not mode.gradients or any(
            name_of(view.target) == "detach" for view in self.lineage(target)
        )
        if hidden and (before.meta["differentiable"] or new.meta["differentiable"]):
            raise Unsupported("a write that autograd does not see, to a tensor that it follows")
        if root.op == "get_attr":
            raise Unsupported("a write to a tensor that is neither a parameter nor a buffer")
        self.now[root] = new
        if _place(part) != _place(whole):
            order = memory_order(whole)
            if not whole.permute(order).is_contiguous() or part.dtype != whole.dtype:
                raise Unsupported("a write through a view of a tensor with gaps or another dtype")
            where = order, part.stride(), part.storage_offset() - whole.storage_offset()
            self.now[root] = self.emit(_stand_ins.replace, (before, new, *where), {}, whole, mode)
        self.versions[root] += 1
        if target is not root:
            self.now[target], self.versions[target] = new, self.versions[root]

    def learn(self, old: Node, given: dict[str, Any]) -> None:
        """A norm's schema does not say that it writes its running statistics."""
        if name_of(old.target) not in ("batch_norm", "instance_norm"):
            raise Unsupported(f"{old.target}, which writes its running statistics")
        names = "input", "weight", "bias", "running_mean", "running_var", "momentum", "eps"
        args = torch.fx.map_arg([*map(given.get, names), "training" not in given], self.read)
        running = [given[name] for name in names[3:5]]
        values = [example(node) for node in (old, *running)]
        y, *updated = self.emit(_stand_ins.learning_norm, args, {}, values, old.meta["mode"])
        self.now[old] = y
        for target, new in zip(running, updated, strict=True):
            new.meta["differentiable"] = False
            self.write(target, new)
            self.pure.statistics.add(self.first.get(self.roots[target]))

    def parent(self, old: Node) -> Node | None:
        if old.target is operator.getitem:
            return old.args[0] if old.args[0] in self.parents else None
        if "out" in old.kwargs:
            return old.kwargs["out"]
        own = set(map(_storage, examples(old)))
        sharing = [x for x in old.all_input_nodes if own & set(map(_storage, examples(x)))]
        if sharing and (len(own) > 1 or sharing[0] is not old.all_input_nodes[0]):
            raise Unsupported(f"{old.target}, whose results share memory with several inputs")
        return sharing[0] if sharing else None

    def add(self, old: Node) -> None:
        op, name = old.target, name_of(old.target)
        if name in _NEEDLESS:
            return
        if op is not operator.getitem and not isinstance(op, torch._ops.OpOverload):
            raise Unsupported(name)
        if parent := self.parent(old):
            self.parents[old] = parent
        self.roots[old] = self.roots[parent] if parent else old
        on_input = parent and self.roots[old].op != "call_function"
        if name in ("as_strided", "resize", "resize_as", "set", "requires_grad") or (
            has_tag(op, "inplace_view")
            and on_input
            and _place(example(parent)) == _place(example(self.roots[old]))
        ):
            raise Unsupported(f"{op}, which depends on how a tensor lies in memory")
        given = {} if op is operator.getitem else named_arguments(old)
        if given.get("running_mean") and given.get("training", given.get("use_input_stats", True)):
            self.learn(old, given)
        elif self.is_write(old):
            written = [a.is_write for a in old.target._schema.arguments]
            if not parent or sum(written) > 1 or not (written[0] or "out" in old.kwargs):
                raise Unsupported(f"{op}, which writes to other arguments than its first or `out`")
            if _place(example(parent)) != _place(example(old)):
                raise Unsupported(f"{op}, which resizes `out`")
            self.write(parent, self.again(old, writes=True))
        else:
            self.read(old)

    def source(self, old: Node, requires_grad: bool) -> None:
        self.roots[old] = old
        new = self.now[old] = self.graph.placeholder(old.name)
        new.meta.update(val=example(old), differentiable=requires_grad)
        if old.op == "placeholder":
            self.pure.inputs.append(new)
            self.first[old] = new
            return
        value = self.pure.constants[new] = operator.attrgetter(old.target)(self.module)
        if type(value) is not torch.Tensor or value.requires_grad:
            raise Unsupported("a tensor that comes from outside the graph's inputs")

    def is_followed(self, view: Node, parent: Node) -> bool:
        """Whether gradients flow into it from its readers, which a hook on it must see."""
        new, root = self.now[view], self.roots[view]
        if not isinstance(new, torch.fx.Node) or (root in self.first and self.versions[root]):
            return False
        plain = new.args[0] is parent and not new.meta.get("writes")
        return bool(plain and new.meta["differentiable"] and new.users)

    def shared(self, old: Node, made: dict[Node, Node]) -> Node:
        """An output, as the views of its root that it was."""
        root = self.roots[old]
        made.setdefault(root, self.first.get(root) or self.read(root))
        for view in self.lineage(old):
            if self.is_write(view):
                made[view] = made[self.parents[view]]
            elif view not in made and self.is_followed(view, made[self.parents[view]]):
                made[view] = self.now[view]
                made[view].meta["shared"] = True
            elif view not in made:
                pick = lambda x: made.get(x) or self.read(x)  # noqa: E731
                args, kwargs = torch.fx.map_arg((view.args, view.kwargs), pick)
                made[view] = self.graph.call_function(view.target, args, kwargs)
                made[view].meta["mode"] = view.meta["mode"]
                self.pure.views.append(made[view])
        return made[old]

    def finish(self, results: list[Any], shares: bool) -> Pure:
        pure, made = self.pure, dict[Node, Node]()
        sharers = Counter(self.roots[x] for x in set(results) if isinstance(x, torch.fx.Node))

        def output(old: Node) -> Node:
            root = self.roots[old]
            return (
                self.shared(old, made)
                if shares and (root in self.first or sharers[root] > 1)
                else self.read(old)
            )

        pure.outputs = list(torch.fx.map_arg(results, output))
        pure.writes = {new: self.read(old) for old, new in self.first.items() if self.versions[old]}
        ends = self.graph.output([pure.outputs, list(pure.writes.values())])
        dead = set()
        for node in reversed(pure.nodes):
            if not node.users and name_of(node.target) in TABLE:
                dead.add(node)
                self.graph.erase_node(node)
        pure.nodes = [node for node in pure.nodes if node not in dead]
        read = {x for node in (*pure.nodes, *pure.views, ends) for x in node.all_input_nodes}
        pure.constants = {x: t for x, t in pure.constants.items() if x in read}
        return pure


def purify(module: Any, requires_grad: list[bool], shares: bool = True) -> Pure:
    """Raises Unsupported if only running the graph as it is would give its effects.

    If it `shares`, outputs share memory with the inputs and with each other as they did.
    """
    rewriting, flags = _Rewriting(module), iter(requires_grad)
    *nodes, output = module.graph.nodes
    for node in nodes:
        if node.op == "call_function":
            rewriting.add(node)
        else:
            rewriting.source(node, node.op == "placeholder" and next(flags))
    return rewriting.finish(list(output.args[0]), shares)
