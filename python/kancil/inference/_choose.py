"""Which tensors and layers of a network become int8, and the nodes that say so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kancil.device import Device
from kancil.inference._calibrate import Grid, Seen, observe
from kancil.inference._network import Array, Network, Node, channel_axis, weight_axis

MOST_ERROR = 0.06  # that one tensor or one layer's weights may bring to the outputs
_MOVING = ("MaxPool", "Reshape", "Flatten")
_JOINING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")


class Verdict(NamedTuple):
    layer: str
    int8: bool
    error: float  # that int8 there brings to the outputs, relative to their deviation


class _Rounded(NamedTuple):
    codes: Array
    scales: Array
    bias: Array
    damage: float


def _rounded(net: Network, node: Node, x: Seen, y: Seen, step: float, energy: float) -> _Rounded:
    """Seven bits, since a CPU without VNNI sums pairs of products in 16. Depthwise has none."""
    w, bias = net.filters(node), net.bias(node)
    most = 127 if w.shape[1:3] == (1, 1) and len(w) > 1 else 64
    # The bias must fit int32, in steps of both scales.
    least = np.maximum(np.abs(bias).reshape(w.shape[:2]) / step / 2**29, 1e-20)
    scales = np.maximum(np.abs(w).max((2, 3)) / most, least)
    if w.shape[2] % 8 == 0:  # `Dots::paired` in cpp/simd/int8.h, with room for the rounding
        fours = w.reshape(*w.shape[:2], -1, 2, 2, 2, w.shape[3])
        sums = np.abs(fours).sum((3, 5)) + np.abs(fours.sum((3, 5)))
        scales = np.maximum(scales, sums.max((2, 3, 4)) / 2 / 124)
    scales = scales.astype(np.float32)
    if weight_axis(node):  # whose groups share the axis
        scales = np.broadcast_to(scales.max(0), scales.shape)
    codes = np.empty_like(net.arrays[node.inputs[1]], np.int8)
    view, carried = net.filters(node, codes), np.zeros(w.shape[:3], np.float32)
    # Neighbouring inputs are alike, so each tap makes up for the last one's error.
    for tap in range(w.shape[3]):
        carried += w[..., tap] / scales[..., None]
        view[..., tap] = np.rint(carried).clip(-most, most)
        carried -= view[..., tap]
    (mean, variance, _), slopes = x.moments(channel_axis(node)), y.moments(channel_axis(node))[2]
    errors, each = view * scales[..., None, None] - w, (len(w), -1, 1)
    phases = math.prod(node.attributes["strides"]) if node.op == "ConvTranspose" else 1
    drift = (errors.sum(3) @ mean.reshape(each)).ravel() / phases
    noise = (np.square(errors).sum(3) @ variance.reshape(each)).ravel() / phases
    damage = float(noise @ slopes) / energy if slopes.any() else math.nan
    return _Rounded(codes, scales.ravel(), bias - drift, damage)


class _Chooser:
    def __init__(self, net: Network) -> None:
        self.net, self.layers, self.readers = net, net.layers(), net.readers()
        self.feeding = {layer.inputs[0] for layer in self.layers}  # all that leads to a layer
        for node in reversed(net.nodes):
            if not self.feeding.isdisjoint(node.outputs):
                self.feeding.update(node.inputs)

    def result(self, node: Node) -> str:
        """After the clip that follows it, if one does."""
        name = self.net.biased(node).outputs[0] if node in self.layers else node.outputs[0]
        after, *others = self.readers[name] or [None]
        if after and not others and after.op in ("Relu", "Clip") and after.inputs[0] == name:
            return after.outputs[0]
        return name

    def tensors(self, layers: Sequence[Node], spared: set[str]) -> dict[str, str]:
        """Those to quantize around these layers, each with the one whose grid it takes."""
        chosen = {layer.inputs[0]: layer.inputs[0] for layer in layers}
        for node in self.net.nodes:
            y, operands = self.result(node), node.inputs[: 1 if node.op in _MOVING else None]
            follows = node.op in _MOVING + _JOINING and all(x in chosen for x in operands)
            if y in spared or y not in self.feeding or not (follows or node in layers):
                continue
            later = [reader for reader in self.readers[y] if reader]
            to_floats = all(reader in self.layers and reader not in layers for reader in later)
            # Other runtimes take a convolution for int8 only if its result is quantized.
            if y in chosen or not (to_floats or node.op in ("MatMul", "Gemm")):
                chosen[y] = chosen[operands[0]] if node.op in _MOVING else y
        return {name: source for name, source in chosen.items() if name not in self.net.outputs}


def quantize_network(
    net: Network, chunks: Sequence[Sequence[Array]], device: Device
) -> list[Verdict]:
    chooser = _Chooser(net)
    candidates = chooser.tensors(chooser.layers, set())
    axes: dict[str, set[int]] = {name: set() for name in candidates}
    for layer in chooser.layers:
        for name in layer.inputs[0], layer.outputs[0]:
            axes.setdefault(name, set()).add(channel_axis(layer))
    seen, energy = observe(net, axes, chunks, device)
    grids = {name: seen[name].grid(energy) for name in axes if name in candidates and name in seen}
    spared = {k for k in axes if k not in grids or not grids[k].damage <= MOST_ERROR**2}
    weights, verdicts = dict[Node, _Rounded](), []
    for layer in chooser.layers:
        x, y = layer.inputs[0], layer.outputs[0]
        if x in grids and y in seen:
            rounded = _rounded(net, layer, seen[x], seen[y], float(grids[x].scale), energy)
            if x not in spared and rounded.damage <= MOST_ERROR**2:
                weights[layer] = rounded
            error = math.sqrt(grids[x].damage + rounded.damage)
            verdicts.append(Verdict(net.names[layer], layer in weights, error))
    chosen = chooser.tensors([*weights], spared)
    _insert(
        net, {name: grids[source] for name, source in chosen.items() if source in grids}, weights
    )
    return verdicts


def _insert(net: Network, grids: dict[str, Grid], weights: dict[Node, _Rounded]) -> None:
    nodes: list[Node] = []

    def dequantized(name: str, codes: Array, scales: Array, axis: int) -> str:
        parts: dict[str, Array] = {
            f"{name}.codes": codes,
            f"{name}.scale": scales,
            f"{name}.zero": np.zeros(len(scales), codes.dtype),
        }
        net.arrays |= parts
        nodes.append(Node("DequantizeLinear", [*parts], [f"{name}.rounded"], {"axis": axis}))
        return f"{name}.rounded"

    def add_pairs(names: Sequence[str]) -> None:
        for name in filter(grids.__contains__, names):
            grid: dict[str, Array] = {
                f"{name}.scale": np.array(grids[name].scale),
                f"{name}.zero": np.array(grids[name].zero, np.uint8),
            }
            net.arrays |= grid
            nodes.append(Node("QuantizeLinear", [name, *grid], [f"{name}.codes"], {}))
            nodes.append(
                Node("DequantizeLinear", [f"{name}.codes", *grid], [f"{name}.rounded"], {})
            )

    add_pairs(net.inputs)
    for node in net.nodes:
        if rounded := weights.get(node):
            net.bias(node)[:], axis = rounded.bias, weight_axis(node)
            own = rounded.scales[: rounded.codes.shape[axis]]
            node.inputs[1] = dequantized(node.inputs[1], rounded.codes, own, axis)
            if node.inputs[2:]:
                steps = rounded.scales * grids[node.inputs[0]].scale
                codes = np.rint(rounded.bias / np.maximum(steps, 1e-38)).clip(-(2**30), 2**30)
                node.inputs[2] = dequantized(node.inputs[2], codes.astype(np.int32), steps, 0)
        node.inputs = [f"{x}.rounded" if x in grids else x for x in node.inputs]
        nodes.append(node)
        add_pairs(node.outputs)
    net.nodes = nodes
