"""Ready-made networks. Each one's `train_one_batch(x, y)` returns (output, loss)."""

from kancil.models._networks import lenet, mobilenet_v2, resnet18, resnet50, unet
from kancil.models._pretrained import load_pretrained

__all__ = ["lenet", "load_pretrained", "mobilenet_v2", "resnet18", "resnet50", "unet"]
