"""An exported float network as plain nodes and arrays, with its norms and biases folded in."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper, numpy_helper

from kancil.sonnx._backend import SingaRep

Array = NDArray[Any]
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Network:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.arrays = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        del model.graph.initializer[:]
        self.inputs, self.outputs = (
            [x.name for x in side] for side in (model.graph.input, model.graph.output)
        )
        self.nodes = [
            Node(
                n.op_type,
                n.input[:],
                n.output[:],
                {a.name: helper.get_attribute_value(a) for a in n.attribute},
            )
            for n in model.graph.node
        ]
        self._fold_constants()
        self.names = {node: node.inputs[1].removesuffix(".W") for node in self.layers()}
        for node in self.layers():
            self._own_weights(node)
        self._fold_into_layers()

    def proto(self) -> ModelProto:
        """With only what leads to the outputs."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                kept.append(helper.make_node(node.op, node.inputs, node.outputs, **node.attributes))
        model = ModelProto()
        model.CopyFrom(self._model)
        del model.graph.node[:]
        model.graph.node.extend(reversed(kept))
        model.graph.initializer.extend(
            numpy_helper.from_array(x, k) for k, x in self.arrays.items() if k in live
        )
        return model

    def readers(self) -> defaultdict[str, list[Node | None]]:
        found: defaultdict[str, list[Node | None]] = defaultdict(
            list, {y: [None] for y in self.outputs}
        )
        for node in self.nodes:
            for x in node.inputs:
                found[x].append(node)
        return found

    def layers(self) -> list[Node]:
        """The convolutions and products whose weights are stored, and that int8 kernels take."""
        return [
            node
            for node in self.nodes
            if node.op in _LAYERS
            and all(x in self.arrays for x in node.inputs[1:])
            and (w := self.arrays[node.inputs[1]]).dtype == np.float32
            and (w.ndim <= 5 if "Conv" in node.op else w.ndim == 2)
            and not node.attributes.get("transA")
        ]

    def filters(self, node: Node, w: Array | None = None) -> Array:
        """A view of its weights as (groups, a group's outputs, its inputs, taps)."""
        w, groups = self.arrays[node.inputs[1]] if w is None else w, node.attributes.get("group", 1)
        w = w.reshape(groups, len(w) // groups, w.shape[1], -1)
        return w.swapaxes(1, 2) if weight_axis(node) else w

    def _fold_constants(self) -> None:
        """Such as a weight's transposition."""
        fixed, made = {"", *self.arrays}, list[str]()
        for node in self.nodes:
            if fixed.issuperset(node.inputs) and not node.op.startswith("Random"):
                fixed.update(node.outputs)
                made += node.outputs
        read = {x for node in self.nodes if not fixed.issuperset(node.inputs) for x in node.inputs}
        if wanted := [name for name in made if name in read and name not in self.outputs]:
            outputs, self.outputs = self.outputs, wanted
            model, self.outputs = self.proto(), outputs
            del model.graph.input[:], model.graph.output[:]
            model.graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
            self.arrays |= zip(wanted, SingaRep(model).run([]), strict=True)
            for node in self.nodes:
                node.outputs = [f"{y}#unused" if y in wanted else y for y in node.outputs]

    def _own_weights(self, node: Node) -> None:
        """Tied ones are about to differ. All but MatMul get a bias."""
        name, w = node.outputs[0], self.arrays[node.inputs[1]]
        zeros = np.zeros(np.prod(self.filters(node).shape[:2]), np.float32)
        self.arrays[f"{name}.W"] = w.copy()
        self.arrays[f"{name}.b"] = zeros + self.arrays[node.inputs[2]] if node.inputs[2:] else zeros
        node.inputs[1:] = f"{name}.W", f"{name}.b"
        if node.op == "MatMul":
            add = Node("Add", [f"{name}#bare", node.inputs.pop()], node.outputs, {})
            node.outputs = add.inputs[:1]
            self.nodes.insert(self.nodes.index(node) + 1, add)

    def bias(self, node: Node) -> Array:
        return self.arrays[node.inputs[1].removesuffix(".W") + ".b"]

    def biased(self, node: Node) -> Node:
        """The node that gives a layer's result."""
        return self.nodes[self.nodes.index(node) + 1] if node.op == "MatMul" else node

    def _fold_into_layers(self) -> None:
        readers = self.readers()
        for layer in self.layers():
            last, w, bias = self.biased(layer), self.filters(layer), self.bias(layer)
            shape = (len(bias), *[1] * (self.arrays[layer.inputs[1]].ndim - 2))
            while len(after := readers[last.outputs[0]]) == 1 and (node := after[0]):
                others = [self.arrays[x] for x in node.inputs[1:] if x in self.arrays]
                if len(others) < len(node.inputs) - 1:
                    break
                if node.op == "BatchNormalization" and layer.op != "MatMul":
                    scale, shift, mean, variance = others
                    gain = scale / np.sqrt(variance + node.attributes["epsilon"])
                    w *= gain.reshape(*w.shape[:2], 1, 1)
                    bias[:] = (bias - mean) * gain + shift
                elif node.op == "Add" and others[0].shape == shape:
                    bias += others[0].ravel()
                else:
                    break
                last.outputs = node.outputs
                self.nodes.remove(node)


def weight_axis(node: Node) -> int:
    """That of the output channels."""
    return int(node.op != "Conv" and not node.attributes.get("transB"))


def channel_axis(node: Node) -> int:
    return 1 if "Conv" in node.op else -1
