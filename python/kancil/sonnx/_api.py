"""The public names, gathered so that one import loads them all."""

from onnx import save

from kancil.sonnx._backend import Backend, SingaRep, SONNXModel, get_op
from kancil.sonnx._export import export
from kancil.sonnx._files import load
from kancil.sonnx._from_tape import SingaFrontend, to_onnx

SingaBackend = Backend
prepare = Backend.prepare
run_node = Backend.run_node

__all__ = [
    "Backend",
    "SONNXModel",
    "SingaBackend",
    "SingaFrontend",
    "SingaRep",
    "export",
    "get_op",
    "load",
    "prepare",
    "run_node",
    "save",
    "to_onnx",
]
