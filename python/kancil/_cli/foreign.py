"""A Darknet model, in the place of a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kancil import darknet, device, model
from kancil._cli.detect.formats import read_names
from kancil._cli.detect.use import Description
from kancil._cli.run_folder import VERSION
from kancil._cli.trained import Trained
from kancil.darknet._heads import Softmax
from kancil.data._text import naming
from kancil.tensor import Tensor

_T = TypeVar("_T")


def weights_of(source: Path, given: Path | None, suffix: str) -> Path:
    if not (given or source.with_suffix(suffix).exists()):
        source.stat()
        raise ValueError(f"there is no {source.with_suffix(suffix)}: give --weights FILE")
    return given or source.with_suffix(suffix)


def _names(cfg: Path, given: Path | None, count: int) -> tuple[str, ...]:
    """Those given, or those of the one `.names` file beside the `.cfg`, or else the indices."""
    near = [*cfg.parent.glob("*.names")]
    path = given or (near[0] if len(near) == 1 else None)
    with naming(path):
        names = read_names(path, distinct=False) if path else []
    if given and len(names) != count:
        raise ValueError(f"{given} has {len(names):,} names, but {cfg} has {count:,} classes")
    return tuple(names if len(names) == count else map(str, range(count)))


class _Logits(model.Model):
    def __init__(self, net: darknet.Darknet) -> None:
        self.net = net

    def forward(self, x: Tensor) -> Any:
        return (self.net(x) + 1e-30).log()


class Foreign(Trained):
    """It serves `predict` and `convert`. `task` is None if it gives neither boxes nor classes."""

    def __init__(
        self, cfg: Path, weights: Path | None, names: Path | None, threads: int | None
    ) -> None:
        self.dev, self.version = device.create_cpu_device(threads=threads), VERSION
        self.net = net = darknet.load(cfg, weights_of(cfg, weights, ".weights"), device=self.dev)
        self.task, self._described = None, {}
        if heads := net._heads():
            self.task, self._described = "detect", Description.of(net)._asdict()
            self.classes = _names(cfg, names, heads[0].classes)
        elif any(isinstance(x, Softmax) and not x.tree for x in net.layers[-2:]):
            self.task, self.classes = "classify", _names(cfg, names, net.layers[-1].shape[0])
            self._described = {"shape": net.shape, "pixel_scale": 1 / 255}
            self._described |= {"mean": [0] * net.shape[0], "std": [1] * net.shape[0]}
        self.settings = {"task": self.task, "label_kind": None, "batch_size": 16}

    def preprocessing(self, parse: Callable[[Any], _T]) -> _T:
        return parse(self._described)

    def network(self, build: Callable[[], model.Model]) -> model.Model:
        net = self.net if self.task == "detect" else _Logits(self.net).eval()
        net.graph(True)
        return net
