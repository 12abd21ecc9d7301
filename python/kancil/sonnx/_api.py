"""The public names, gathered so that one import loads them all."""

from onnx import save as save

from kancil.sonnx._backend import Backend as Backend
from kancil.sonnx._backend import SingaRep as SingaRep
from kancil.sonnx._backend import SONNXModel as SONNXModel
from kancil.sonnx._backend import get_op as get_op
from kancil.sonnx._export import export as export
from kancil.sonnx._files import load as load
from kancil.sonnx._from_tape import SingaFrontend as SingaFrontend
from kancil.sonnx._from_tape import to_onnx as to_onnx

SingaBackend = Backend
prepare = Backend.prepare
run_node = Backend.run_node
