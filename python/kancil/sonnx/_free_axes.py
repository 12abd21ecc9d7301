"""The axes that an export leaves free, and the sizes at which forward is tried for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil._graph.graph import Graph
from kancil.sonnx._merge import BATCH, NotFree, Sizes
from kancil.sonnx._writer import Writer


def _lengths(n: int) -> list[int]:
    """Multiples, which strided networks take; others, which show rounding; and a far one."""
    return [2 * n, 3 * n, n + 1, n + 2, n + 3, 2 * n + 7, n - 1, n // 2, n * (2 + 4096 // n)]


class FreeAxes:
    def __init__(
        self, example: Writer, batch: bool, axes: Mapping[str, Mapping[int, str] | Sequence[int]]
    ) -> None:
        self._shapes = {name: spec.shape for name, spec in example.inputs.items()}
        ports = example.inputs | example.outputs
        if not isinstance(axes, Mapping) or not axes.keys() <= ports.keys():
            raise ValueError(f"export: dynamic_axes must be a dict by {[*ports]}, not {axes!r}")
        self.labels: dict[str, dict[int, str]] = {name: {} for name in ports}
        for port, given in axes.items():
            named = given if isinstance(given, Mapping) else {i: f"{port}_{i}" for i in given}
            for axis, label in named.items():
                if not (isinstance(label, str) and label):
                    raise TypeError(f"export: dynamic_axes must name each axis, not as {label!r}")
                self.labels[port][checks.axis("export", axis, ports[port].shape)] = label
        first, shape = next(iter(self._shapes.items()))
        self._batch = self.labels[first].get(0, BATCH) if shape else BATCH
        for port, other in self._shapes.items():
            if batch and shape and other[:1] == shape[:1]:
                self.labels[port].setdefault(0, self._batch)
        self._given: dict[str, int] = {}
        for port, shape in self._shapes.items():
            for axis, label in self.labels[port].items():
                if self._given.setdefault(label, shape[axis]) != shape[axis]:
                    raise ValueError(
                        f"export: the axes named {label!r} have the lengths {self._given[label]} "
                        f"and {shape[axis]} in the inputs"
                    )

    def graphs(self, record: Callable[[list[Shape]], Graph]) -> dict[Sizes, Graph]:
        """The largest first. A batch may be any, but forward may refuse some other sizes."""
        found: dict[Sizes, Graph] = {}
        base = {label: max(n, 1) for label, n in self._given.items()}

        def attempt(changes: Mapping[str, int]) -> Exception | None:
            sizes = base | {**changes}
            shapes = [
                tuple(sizes.get(self.labels[port].get(i, ""), n) for i, n in enumerate(shape))
                for port, shape in self._shapes.items()
            ]
            try:
                found[tuple(sizes.items())] = record(shapes)
            except Exception as error:
                return error
            return None

        others: dict[str, list[int]] = {}
        for label, n in base.items():
            is_batch = label == self._batch
            tried = (
                [1, 2, 3, n, 2 * n + 1025] if is_batch else [n, *filter((1).__lt__, _lengths(n))]
            )
            errors = {size: attempt({label: size}) for size in dict.fromkeys(tried)}
            others[label] = [size for size, error in errors.items() if not error and size != n]
            for size, error in errors.items():
                if (
                    error
                    and not isinstance(error, MemoryError)
                    and (is_batch or len(others[label]) < 2)
                ):
                    what = "a batch" if is_batch else "a size"
                    raise NotFree(label, f"forward fails for {what} of {size}: {error}") from error
        # Sizes that change together tell a product of two from a sum.
        for turn in range(2 * (len(base) > 1)):
            chosen = enumerate((k, sizes) for k, sizes in others.items() if sizes)
            attempt({label: sizes[(turn + i) % 2 % len(sizes)] for i, (label, sizes) in chosen})
        if len(base) > 1:
            attempt({label: max(n, *others[label][:2], 2) for label, n in base.items()})
        order = sorted(found, key=lambda s: (min(n for _, n in s) > 1, math.prod(n for _, n in s)))
        return {sizes: found[sizes] for sizes in reversed(order)}
