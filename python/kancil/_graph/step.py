"""One traced call: its guards, its program, and how results get back to the caller."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Set
from typing import Any

from kancil import _core
from kancil._engine.claims import serve
from kancil._engine.dispatch import plain_layout, transaction
from kancil._engine.ir import Slot, Specs, Value
from kancil._engine.mode import current, setting
from kancil._engine.tape import Edge, Replayed
from kancil._engine.tree import slots_within
from kancil._engine.varying import Uses, Varying
from kancil._engine.watched import MISSING, same
from kancil._graph.graph import Graph
from kancil._graph.observer import observe
from kancil._graph.program import Program
from kancil._graph.reach import Reach
from kancil._graph.record import Recording
from kancil._graph.structure import is_number, map_leaves, put_tensors, signature, take_tensors
from kancil._ops.create import scalar
from kancil.tensor import Tensor

Planner = Callable[[Graph, list[Any]], Program]


class Call:
    """A model's call. Those with equal keys differ only in their tensors' values and numbers."""

    def __init__(
        self, owner: Any, body: Any, training: bool, limit: int | None, args: Any, kwargs: Any
    ) -> None:
        self.owner, self.body, self.training, self.limit = owner, body, training, limit
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor]
        self.numbers: list[Any] = []
        self.inputs: list[Value] = []  # made from the numbers, by the step that fits
        if not kwargs and len({id(t) for t in args if isinstance(t, Tensor)}) == len(args):
            form: object = None  # the usual call, which needs no walk
            self.tensors, self.plain = list(args), True
        else:
            tree, self.tensors, self.plain = take_tensors((args, kwargs), self.numbers.append)
            form, self.numbers = signature(tree), [*filter(is_number, self.numbers)]
        self.slots = list(dict.fromkeys(t._slot for t in self.tensors))
        self.key = (
            training,
            limit,
            current.gradients,
            form,
            [(self.slots.index(t._slot), t.requires_grad, t.stores_grad) for t in self.tensors],
            [(slot.value.memory().layout, slot.value.device) for slot in self.slots],
        )

    def shapes(self) -> tuple[bool, Specs]:
        return self.training, tuple(slot.value.spec for slot in self.slots)

    def is_intact(self) -> bool:
        """Whether the body has left its arguments as they came, but for their tensors' values."""
        now = Call(self.owner, self.body, self.training, self.limit, self.args, self.kwargs)
        return (
            now.key == self.key
            and all(map(operator.is_, now.numbers, self.numbers))
            and all(map(operator.is_, now.tensors, self.tensors))
            and all(name[0] == "_" for t in self.tensors for name in vars(t))
        )


def _made(parameters: list[Edge | None] | None, call: Call, values: Iterator[Value]) -> Tensor:
    """A result that the program computes, with the parameters behind it if it is on the tape."""
    y = Tensor._of(next(values))
    if parameters is not None:
        y._creator = Replayed()
        y._creator._link(parameters + [t._edge() for t in call.tensors], 1)
    return y


def _given(index: int, whole: bool, call: Call, values: Any) -> Tensor:
    return call.tensors[index] if whole else call.tensors[index].data


def _lasting(t: Tensor, call: Call, values: Any) -> Tensor:
    return t


class Pinned(Exception):
    """The body's graph depends on the value of a number that was to be an input."""


class Step:
    """The program's results are the returned tensors, then changed arguments, then escapes.

    `guards` is None if the body has to run again at the next call. The `free` ones of the call's
    numbers become inputs; that trace is only tried on a body just seen to have no effects.
    """

    def __init__(
        self,
        call: Call,
        plan: Planner,
        guarded: bool,
        evaluates: bool,
        free: Set[int] = frozenset(),
    ) -> None:
        self.key, self.shapes = call.key, call.shapes()
        self.numbers = [None if i in free else n for i, n in enumerate(call.numbers)]
        self.used = 0  # when, among the model's calls
        self._result: Any = None
        self._outputs: list[Callable[[Call, Any], Tensor]] = []
        self._escaped: list[Slot] = []
        reach = Reach(call.owner) if guarded else None
        scope = Recording(reach, evaluates, (call.limit or _core.available_memory()) // 2)
        self._assignments, self._uses = scope.assignments, Uses(scope)
        try:
            with setting("scope", scope):
                self._trace(scope, call, free)
        except BaseException as error:
            scope.forget_tape()
            self._forget_unmade()
            # What eager mode would have committed before the same error takes effect.
            if scope.committed and not free and error.args != (Value.absence,):
                del scope.graph.nodes[scope.committed :], scope.graph.results[:]
                self._outputs, self._result = [], None
                self._plan(scope, call, plan)
                self.run(call)
            scope.ahead.clear()
            raise
        finally:
            self._uses.scope = None
            if free and reach:
                reach.undo_logs()
        scope.forget_tape()
        scope.known.clear()
        self.fetched = scope.fetched
        self._escaped = scope.escaped()
        self.guards = reach.guards if reach and self._can_replay(scope, reach, call) else None
        if free and (self._uses.pinned or not (self.guards and reach) or reach.asks_types):
            raise Pinned
        try:
            self._plan(scope, call, plan)
        except BaseException:
            scope.ahead.clear()  # it is in a cycle with its keys
            self._forget_unmade()
            raise

    def _trace(self, scope: Recording, call: Call, free: Set[int]) -> None:
        """Only Values outlive this function, not the Tensors that the body made."""
        for slot in call.slots:
            scope.take(slot)
        args, kwargs, places = call.args, call.kwargs, itertools.count()

        def stand_in(leaf: Any) -> Any:
            if is_number(leaf) and (i := next(places)) in free:
                return Varying(self._uses, lambda known: known.given[i], leaf)
            return leaf

        if free:
            args, kwargs = map_leaves((args, kwargs), stand_in)
        body = functools.partial(call.body, *args, **kwargs)
        if scope.reach:
            others: list[object] = []
            take_tensors((call.args, call.kwargs), others.append)
            scope.reach.add(call.owner, call.body, *others)
            result, complete = observe(body, scope.reach.enter)
            scope.repeats |= not complete
        else:
            result = body()
        leaves: list[object] = []
        self._result, outputs, plain = take_tensors(result, leaves.append)
        self._uses.pinned |= Varying in map(type, leaves)
        scope.repeats |= not plain
        parameters = [p._edge() for p in scope.tensors.values() if p.stores_grad]
        for y in outputs:
            if y._slot in scope.arguments:
                whole = any(t is y for t in call.tensors)
                index = [t is y if whole else t._slot is y._slot for t in call.tensors].index(True)
                self._outputs.append(functools.partial(_given, index, whole))
            elif not scope.owns(y._slot):
                self._outputs.append(functools.partial(_lasting, y))
            else:
                behind = parameters * y._follows_parameters() if y.creator._edges else None
                self._outputs.append(functools.partial(_made, behind))
                scope.graph.results.append(scope.use(y._value))
        scope.commit()

    def _can_replay(self, scope: Recording, reach: Reach, call: Call) -> bool:
        assigned = any(
            lasting and name[0] != "_" and not same(old, vars(holder).get(name, MISSING))
            for (_, name), (holder, old, lasting) in self._assignments.items()
        )
        # A layer or optimizer that the body makes would start afresh at the next call.
        made = {
            key: holder for (key, _), (holder, _, lasts) in self._assignments.items() if not lasts
        }
        stateful = any(
            isinstance(t, Tensor)
            and not scope.owns(t._slot)
            and (t._is_parameter or t._slot in scope.writes)
            for holder in made.values()
            for t in vars(holder).values()
        )
        if scope.repeats or self._escaped or assigned or stateful or not call.is_intact():
            return False
        reach.add(*scope.tensors.values())
        sealed = reach.seal()
        reach.guards.ask(functools.partial(_kinds, [*reach.slots, *scope.used]), noted=True)
        # The body may have reached these by another way, or made optimizer state for them.
        known = reach.slots | scope.updated
        self._pinned = [(i, t) for i, t in enumerate(call.tensors) if t._slot in known]
        self._reserved = (known | scope.used).difference(call.slots)
        return sealed

    def _plan(self, scope: Recording, call: Call, plan: Planner) -> None:
        graph, changed = scope.graph, scope.committed_arguments
        self._changed = [call.slots.index(slot) for slot in changed]
        graph.results += [*changed.values(), *(slot.value for slot in self._escaped)]
        slots, hosts = graph.slots(), graph.hosts()
        layouts = [slot.value.memory().layout for slot in call.slots]
        layouts += [plain_layout(x.spec) for x in graph.arguments[len(layouts) :]]
        self.program = plan(graph, layouts)
        self.has_hosts = bool(hosts)
        self._operands = self.program.operands(slots, hosts)
        self._read = frozenset(scope.used)
        self._refreshers, self._ahead = list(scope.refreshers), scope.ahead
        # An Operator keeps the values of one call, and state must pass from one call to the next.
        self.serial = bool(scope.writes or hosts or self._escaped)

    def fits(self, call: Call) -> bool:
        return (
            self.guards is not None
            and self.key == call.key
            and all(call.tensors[i] is t for i, t in self._pinned)
            and self._reserved.isdisjoint(call.slots)
            and (not call.numbers or self.takes_numbers(call))
            and self.guards.hold()
        )

    def takes_numbers(self, call: Call) -> bool:
        pairs = zip(self.numbers, call.numbers, strict=True)
        if not all(own is None or same(own, given) for own, given in pairs):
            return False
        try:
            if (known := self._uses.redo(call.numbers)) is None:
                return False
            call.inputs = [scalar(f(known), device) for f, device in self._uses.inputs]
        except (ArithmeticError, TypeError, ValueError):  # which the body will raise in its turn
            return False
        return True

    def run(self, call: Call) -> Any:
        try:
            if not call.training:
                return serve(lambda: self._read, lambda: self._run(call))
            with transaction() as scope:
                scope.claim(self._operands.written)
                return self._run(call)
        except BaseException:
            self._forget_unmade()
            raise
        finally:
            self._ahead.clear()
            self._assignments = {}

    def _run(self, call: Call) -> Any:
        for refresh in self._refreshers:
            refresh()
        arguments = [slot.value.memory().share() for slot in call.slots]
        arguments += [value.memory() for value in call.inputs[: len(self._uses.inputs)]]
        values = iter(self.program.run(arguments, self._operands))
        outputs = [output(call, values) for output in self._outputs]
        for i in self._changed:
            value = next(values)
            device, changed = value.device, [t for t in call.tensors if t._slot is call.slots[i]]
            changed[0]._overwrite(value).to_device(device)
        for slot in self._escaped:
            slot.value = next(values)
        return put_tensors(self._result, outputs)

    def _forget_unmade(self) -> None:
        """After a failure, no attribute may be left with a tensor that will never get a value."""
        for (_, name), (holder, old, _) in self._assignments.items():
            if any(slot.value.array is None for slot in slots_within([vars(holder).get(name)])):
                vars(holder).pop(name) if old is MISSING else vars(holder).update({name: old})


def _kinds(slots: list[Slot]) -> list[object]:
    return list(map(operator.attrgetter("value.spec", "value.device"), slots))
