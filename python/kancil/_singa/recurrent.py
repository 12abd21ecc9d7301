"""SINGA's layers that Kancil leaves out."""

from __future__ import annotations

from kancil.layer._base import Layer


class _Recurrent(Layer):
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            f"{type(self).__name__}: Kancil has no recurrent layers. Use Conv1d over the sequence, "
            "or write the cell with Linear layers and call it in a loop"
        )


class RNN(_Recurrent):
    """Raises, since Kancil has no recurrent layers."""


class LSTM(_Recurrent):
    """Raises, since Kancil has no recurrent layers."""


class CudnnRNN(_Recurrent):
    """Raises, since Kancil has no recurrent layers."""
