"""What the built-in models' training steps share."""

from kancil.model._model import Model


def check_optimizer(net: Model) -> None:
    if net.optimizer is None:
        raise RuntimeError("training needs an optimizer: call set_optimizer() first")
