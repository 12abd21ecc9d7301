"""Ready-made networks. Each one's `train_one_batch(x, y)` returns (output, loss)."""

from kancil._engine import hints as _hints
from kancil.models._base import Classifier
from kancil.models._create import create, names
from kancil.models._networks import lenet, mobilenet_v2, resnet18, resnet50, unet
from kancil.models._nnunet import nnunet
from kancil.models._pretrained import load_pretrained

__all__ = [
    "Classifier",
    "create",
    "lenet",
    "load_pretrained",
    "mobilenet_v2",
    "names",
    "nnunet",
    "resnet18",
    "resnet50",
    "unet",
]

_hints.module_hints(globals())
