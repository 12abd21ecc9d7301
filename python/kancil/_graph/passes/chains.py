"""Joins neighbouring steps that treat each block of channels, or each sample, alone.

They then run depth first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from kancil import _core
from kancil._graph.passes.steps import Block, Step

_MOST_LINKS = 8  # all that a chain reads and writes is in memory at once
_MOST_WAITING = 64  # each new step is compared with them all


def _roots(blocks: Iterable[Block]) -> set[Block]:
    return {block.root() for block in blocks}


def _commutes(step: Step, others: Sequence[Step]) -> bool:
    reads, writes = _roots(step.inputs), _roots(step.outputs)
    return all(
        writes.isdisjoint(_roots(other.inputs))
        and (reads | writes).isdisjoint(_roots(other.outputs))
        for other in others
    )


def _is_link(step: Step) -> bool:
    return (
        step.kernel.slices > 0
        and all(block.root() is block for block in step.outputs)
        and all(map(Block.is_whole, step.inputs + step.outputs))
    )


def _uses(step: Step) -> list[tuple[Block, tuple[_core.Layout, bool]]]:
    """How it sees each operand: the layout, and whether a sample needs all of it."""
    kernel, blocks = step.kernel, step.inputs + step.outputs
    roles = kernel.roles if isinstance(kernel, _core.PerSample) else [None] * len(blocks)
    whole = (role not in (None, _core.Role.batched) for role in roles)
    return list(zip(blocks, zip(kernel.inputs + kernel.outputs, whole, strict=True), strict=True))


def _gathered(links: Sequence[Step]) -> set[Block]:
    """The outputs that are there only after the last sample."""
    return {b for link in links for b, (_, whole) in _uses(link)[len(link.inputs) :] if whole}


def _kind(step: Step) -> object:
    return step.device, type(step.kernel), step.kernel.slices


def _continues(step: Step, links: Sequence[Step]) -> bool:
    """Its slices must be theirs, so it may not read one of their tensors through a view."""
    if not _is_link(step) or _kind(step) != _kind(links[0]):
        return False
    seen = {block: use for link in links for block, use in _uses(link)}
    agrees = all(seen.get(block, use) == use for block, use in _uses(step))
    return agrees and _gathered(links).isdisjoint(step.inputs)


def _is_light(step: Step, first: Step) -> bool:
    """Whether it is work on weights or statistics, which may be moved out of a chain's way."""
    largest = max((block.layout.bytes for block in step.inputs + step.outputs), default=0)
    small = 2 * largest <= max(x.bytes for x in first.kernel.inputs[:2] + first.kernel.outputs[:1])
    return small and not step.kernel.fallible and not _is_link(step)


def _donors(links: Sequence[Step]) -> dict[Block, list[Block]]:
    """For each output, the inputs that it may overwrite and no later link reads."""
    last = {block: link for link in links for block in link.inputs}
    donors: dict[Block, list[Block]] = {block: [] for link in links for block in link.outputs}
    for link in links:
        for output, i in (pairs := link.kernel.may_overwrite):
            donor = link.inputs[i]
            uses = {(output, k) for k, block in enumerate(link.inputs) if block is donor}
            if last[donor] is link and uses.issubset(pairs):
                donors[link.outputs[output]].append(donor)
    return donors


def _joined(links: list[Step], readers: Counter[Block]) -> list[Step]:
    made = _donors(links)
    read = Counter(block for link in links for block in link.inputs)
    # Norms alone gain nothing, since each already makes its second pass in cache.
    gains = not read.keys().isdisjoint(made) and any(link.kernel.flops for link in links)
    by_samples = len(links) > 1 and isinstance(links[0].kernel, _core.PerSample)
    if not (gains or by_samples):
        return links
    gathered = _gathered(links)
    inputs = [block for block in read if block not in made]
    outputs = [block for block in made if readers[block] > read[block] or block in gathered]
    inner = [block for block in made if block not in outputs]
    numbers = {block: i for i, block in enumerate(inputs + outputs)}
    unclaimed = set(inner)
    # A product hides the fetching of the lines that it writes, and a norm after it would not.
    for y in outputs if by_samples else ():
        if donor := next((d for d in made[y] if d in unclaimed), None):
            numbers[donor], made[y] = numbers[y], []
            unclaimed.remove(donor)
    for block in [block for block in inner if block in unclaimed]:
        donor = next((donor for donor in made[block] if donor in unclaimed), None)
        numbers[block] = numbers[donor] if donor else max(numbers.values()) + 1
        unclaimed.discard(donor)
    wiring = [(link.kernel, [numbers[b] for b in link.inputs + link.outputs]) for link in links]
    overwrites = [(k, numbers[d]) for k, y in enumerate(outputs) for d in made[y] if d in inputs]
    device = links[0].device
    join: Callable[..., _core.Kernel] = _core.chain_samples if by_samples else _core.chain
    kernel = join(device._native, wiring, len(inputs), len(outputs), overwrites)
    work = tuple(label for link in links for label in link.work)
    name, views = "+".join(link.name for link in links), sum((k.views for k in links), ())
    return [Step(name, kernel, device, inputs, outputs, None, work, views)]


def chain_steps(steps: Sequence[Step], results: Collection[Block]) -> list[Step]:
    readers = Counter([*results, *(block.root() for step in steps for block in step.inputs)])
    done: list[Step] = []
    links: list[Step] = []
    waiting: list[Step] = []  # light steps that need a link's result
    for step in steps:
        if 0 < len(links) < _MOST_LINKS and _continues(step, links) and _commutes(step, waiting):
            links.append(step)
        elif links and len(waiting) < _MOST_WAITING and _is_light(step, links[0]):
            (done if _commutes(step, links + waiting) else waiting).append(step)
        else:
            done += _joined(links, readers) + waiting
            links, waiting = [], []
            (links if _is_link(step) else done).append(step)
    return done + _joined(links, readers) + waiting
