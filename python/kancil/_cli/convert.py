"""`kancil convert`."""

import argparse
from pathlib import Path
from typing import Any

from kancil import caffe, sonnx
from kancil._checkpoint.atomic import replacing
from kancil._cli import foreign, options
from kancil._cli.export import onnx_path
from kancil._cli.text import dimensions, printable
from kancil._extras import require
from kancil._graph.sketch import sketch
from kancil.device import get_default_device
from kancil.tensor import Tensor

SUMMARY = "Write a Darknet or a Caffe model as ONNX."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a .cfg or .prototxt file")
    add_weights(parser)
    parser.add_argument("file", type=onnx_path, metavar="FILE.onnx")


def add_weights(parser: argparse.ArgumentParser) -> None:
    told = "(default: the file of the same name beside it)"
    parser.add_argument("--weights", type=options.path, metavar="FILE", help=told)
    told = "a .cfg's classes, one on each line (default: the .names file beside it)"
    parser.add_argument("--names", type=options.path, metavar="FILE", help=told)


def _of_darknet(args: argparse.Namespace) -> Any:
    source = foreign.Foreign(args.source, args.weights, args.names, None)
    metadata = source.metadata() if source.task == "detect" else None
    return sonnx.export(source.net, [Tensor((1, *source.net.shape))], metadata=metadata)


def _of_caffe(args: argparse.Namespace) -> Any:
    """Its inputs and outputs keep their names."""
    from kancil.sonnx._export import freest

    net = caffe.load(args.source, foreign.weights_of(args.source, args.weights, ".caffemodel"))
    shapes = [*net.inputs.values()]
    graph = (model := freest(net, [*map(Tensor, shapes)])[0]).graph
    ports = [*graph.input, *graph.output]
    blobs = [*net.inputs, *sketch(net.forward, shapes, get_default_device())]
    taken = {x.name for x in graph.initializer} | {y for node in graph.node for y in node.output}
    free = taken.isdisjoint(blobs) and len({*blobs}) == len(blobs)
    names = {x.name: blob for x, blob in zip(ports, blobs, strict=True) if free}
    for port in ports:
        port.name = names.get(port.name, port.name)
    for side in (side for node in graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    if net._finders:
        print("ONNX has no DetectionOutput, so the file gives that layer's bottoms.")
    return model


def run(args: argparse.Namespace) -> None:
    convert = {".cfg": _of_darknet, ".prototxt": _of_caffe}.get(args.source.suffix.lower())
    if not convert:
        raise argparse.ArgumentError(None, f"SOURCE must be a .cfg or .prototxt, not {args.source}")
    require("onnx", "onnx")
    model = convert(args)
    with replacing(args.file) as file:
        file.write(model.SerializeToString())
    print(f"Wrote {printable(args.file)}")
    for side, ports in ("In: ", model.graph.input), ("Out:", model.graph.output):
        for port in ports:
            sizes = [x.dim_value or x.dim_param or "?" for x in port.type.tensor_type.shape.dim]
            print(side, printable(port.name), dimensions(sizes))
