"""The command line of `tools/bench`."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import commits
from benchmarks.convolutions import CONVOLUTIONS
from benchmarks.layers import LAYERS
from benchmarks.networks import NETWORKS
from benchmarks.public import TIMED
from benchmarks.suites import (
    attention,
    changing,
    chart,
    foreign,
    imported,
    imports,
    inference,
    loading,
    memory,
    models,
    pytorch,
    ranks,
    scaling,
    segmenting,
    single_layers,
    steadiness,
)

_DESCRIPTION = """
Measure Kancil against its peers. The sides take turns in separate processes, with equal threads.
Tuned PyTorch means the faster of its memory formats, fused optimizers, tcmalloc and, for bfloat16,
autocast. Needs torch and libtcmalloc_minimal; `inference` also needs onnx, onnxruntime and
openvino, `imported` onnx, `pytorch`, `create` and `segment` tools/get_public_models, and `chart`
matplotlib. With `--against` the only peer is another commit's build, which needs none of them.
"""


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if getattr(options, "against", None):
        options.against = commits.resolve(options.against)
        commits.built(options.against)
    options.run(options)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="tools/bench", description=_DESCRIPTION)
    commands = parser.add_subparsers(dest="suite", required=True)

    def suite(
        name: str,
        run: Callable[[Namespace], None],
        names: Collection[str],
        *,
        seconds: float | None,
        default: Sequence[str] = ("*",),
    ) -> ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)

        def run_selected(options: Namespace) -> None:
            for pattern in options.names:
                if not any(fnmatchcase(name, pattern) for name in names):
                    command.error(f"{pattern!r} matches none of: {', '.join(names)}")
            options.names = [n for n in names if any(fnmatchcase(n, p) for p in options.names)]
            run(options)

        command.set_defaults(run=run_selected)
        listing = f"names or globs (default: {' '.join(default)}) among: {', '.join(names)}"
        command.add_argument("names", nargs="*", default=default, metavar="NAME", help=listing)
        return timed(command, seconds)

    def timed(command: ArgumentParser, seconds: float | None) -> ArgumentParser:
        add = command.add_argument
        add("--rounds", type=_positive, default=5, help="turns for each side (default: 5)")
        add("--threads", type=_positive, default=len(os.sched_getaffinity(0)), help="for each side")
        add("--json", type=Path, metavar="FILE", help="also save the results")
        if seconds is not None:
            add("--seconds", type=float, default=seconds, help=f"of one turn (default: {seconds})")
        return command

    training = suite("models", models.run, NETWORKS, seconds=0.6, default=models.DEFAULT)
    layers = suite("layers", single_layers.against_pytorch, LAYERS, seconds=0.06)
    kernels = suite("kernels", single_layers.against_onednn, CONVOLUTIONS, seconds=0.04)
    for command in (training, kernels):
        command.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    for command in (training, layers, kernels):
        command.add_argument("--mode", choices=["eager", "recorded"], default="eager")
    attending = suite("attention", attention.run, attention.CASES, seconds=0.6)
    public = suite("pytorch", pytorch.run, TIMED, seconds=0.6)
    told = "leave out Inductor, which takes minutes to compile each model"
    public.add_argument("--no-inductor", dest="inductor", action="store_false", help=told)
    for command in (training, layers, kernels, attending, public):
        command.add_argument("--isa", choices=["native", "avx2"], default="native")
    serving = suite("inference", inference.run, inference.WORKLOADS, seconds=0.4)
    for command in (training, serving, layers, kernels):
        told = "race a build of this commit instead; it is made once, under build/commits"
        command.add_argument("--against", metavar="COMMIT", help=told)
    suite("memory", memory.run, memory.CASES, seconds=0.6, default=["unet3d"])
    suite("shapes", changing.shapes, changing.CASES, seconds=None)
    suite("create", changing.created, changing.CREATED, seconds=None)
    suite("segment", segmenting.run, segmenting.CASES, seconds=None, default=["*d"])
    suite("ranks", ranks.run, NETWORKS, seconds=None, default=["resnet18"])
    scaling.add_options(
        suite("scaling", scaling.run, NETWORKS, seconds=None, default=scaling.DEFAULT)
    )
    steady = suite("steadiness", steadiness.run, steadiness.CASES, seconds=0.6)
    steady.add_argument("--mode", choices=["eager", "recorded"], default="recorded")
    suite("imported", imported.run, imported.WORKLOADS, seconds=0.6)
    suite("loading", loading.run, loading.CASES, seconds=None)
    suite("import", imports.run, imports.PRELUDES, seconds=None)

    opened = commands.add_parser(
        "opencv", help=foreign.run.__doc__, description=foreign.run.__doc__
    )
    opened.add_argument("names", nargs="+", type=Path, metavar="FILE", help=".cfg or .prototxt")
    timed(opened, 0.2).set_defaults(run=foreign.run)

    drawing = commands.add_parser("chart", help=chart.run.__doc__, description=chart.run.__doc__)
    drawing.add_argument("results", nargs="+", type=Path, metavar="JSON", help="one per series")
    drawing.add_argument("--output", "-o", type=Path, required=True, help="a .png or .svg file")
    drawing.set_defaults(run=chart.run)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)
