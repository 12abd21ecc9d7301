"""The states that the first release made of a file. Its checkpoints hold these, by these names."""

from __future__ import annotations

from kancil.sonnx._flow import REARRANGING, WEIGHTS, Flow, State, is_statistic, is_uniform
from kancil.sonnx._steps import Step, Use


def _role(flow: Flow, use: Use, behind: dict[Step, set[str]]) -> set[str]:
    step, i = use
    if step.op_type in REARRANGING and i == 0:
        return behind.get(step, set())
    if step.op_type in ("Add", "Mul", "Gather"):
        if not flow.varies(other := step.inputs[1 - i]):
            return set()
        bias = step.op_type == "Add" and flow.follows_product(other)
        return {"table" if step.op_type == "Gather" else "bias" if bias else "gain"}
    if step.op_type == "InstanceNormalization" and i:
        return {f"{'group' if flow.is_group_norm(step) else 'instance'} {i}"}
    return {"weight"} if i in WEIGHTS.get(step.op_type, ()) else set()


def first_states(flow: Flow) -> dict[str, State]:
    behind: dict[Step, set[str]] = {}
    for step in reversed(flow.steps):
        if step.op_type in REARRANGING:
            behind[step] = {r for u in flow.uses[step.outputs[0]] for r in _role(flow, u, behind)}
    states: dict[str, State] = {}
    for name, array in flow.floats.items():
        merged, initializer = is_uniform(array), name in flow.initializers
        vector = initializer and array.size in array.shape
        roles = {"weight": True, "table": initializer, "bias": vector}
        roles["gain"] = vector and array.size > 1
        for i in (1, 2):
            roles[f"group {i}"] = not (merged and array.flat[0] == (i == 1))
            roles[f"instance {i}"] = initializer or roles[f"group {i}"]
        uses = flow.uses[name]
        trained = [use for use in uses if any(map(roles.get, _role(flow, use, behind)))]
        statistics = list(filter(is_statistic, uses))
        groups = [[use] for use in trained] if merged else [trained] * bool(trained)
        made = [State(name, group, True) for group in groups]
        made += [State(name, [use], False) for use in statistics]
        taken = merged and len(uses) > len(trained) + len(statistics)  # by a constant
        states |= {f"{name}#{i + 1}" if i else name: s for i, s in enumerate(made, int(taken))}
    return states
