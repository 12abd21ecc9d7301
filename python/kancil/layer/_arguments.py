"""Errors that say how a layer's arguments were read."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Constructor = TypeVar("Constructor", bound=Callable[..., None])

# Other frameworks' keywords that spelling alone does not match.
_SYNONYMS = {
    "p": "ratio",
    "rate": "ratio",
    "dim": "axis",
    "start_dim": "axis",
    "units": "out_features",
    "filters": "nb_kernels",
    "out_channels": "nb_kernels",
    "pool_size": "kernel_size",
    "epsilon": "eps",
    "elementwise_affine": "affine",
    "num_embeddings": "input_dim",
    "embedding_dim": "output_dim",
}


def _unknown(op: str, keyword: str, known: list[str]) -> TypeError:
    if keyword == "activation":
        return TypeError(f"{op}: takes no activation; follow it with one, such as ReLU()")
    close = difflib.get_close_matches(_SYNONYMS.get(keyword, keyword), known, 1, 0.65)
    hint = f"did you mean {close[0]}=? Its" if close else "its"
    return TypeError(f"{op}: has no keyword {keyword}=; {hint} keywords are {', '.join(known)}")


def _named(constructor: Callable[..., None]) -> list[str]:
    _, *parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def with_hints(constructor: Constructor) -> Constructor:
    """Makes a call that does not fit the signature name the layer, and the keyword meant."""
    signature = inspect.signature(constructor)
    parameters = list(signature.parameters.values())[1:]
    known = _named(constructor)
    by_position = ", ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(constructor)
    def checked(self: object, *args: Any, **kwargs: Any) -> None:
        op = type(self).__name__
        for keyword in kwargs:
            if keyword not in known:
                raise _unknown(
                    op, keyword, list(dict.fromkeys(known + _named(type(self).__init__)))
                )
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            how = f"it read {args} as ({by_position})" if by_position else "it takes only keywords"
            raise TypeError(f"{op}: {error}; {how}") from None
        constructor(self, *args, **kwargs)

    return cast("Constructor", checked)


def as_read(op: str, **arguments: object) -> str:
    given = ", ".join(map(repr, arguments.values()))
    return f"{op}({given}) is read as {', '.join(f'{k}={v!r}' for k, v in arguments.items())}"


def check_once(reading: str, **keywords: bool) -> None:
    """Each of `keywords` tells whether a setting was given both by position and by name."""
    for name, twice in keywords.items():
        if twice:
            raise TypeError(f"{reading}, but {name}= is given too")


def check_width(
    reading: str, stated: object, shape: tuple[int, ...], advice: str = "", axis: int = 1
) -> None:
    """The length that the arguments state for the input's axis, if any, must be its own."""
    if stated is not None and stated != shape[axis]:
        raise ValueError(f"{reading}, but input {shape} has {shape[axis]} on axis {axis}{advice}")
