"""ONNX import and export. The onnx package is imported when a name is first used."""

import typing as _typing

from kancil._engine import hints as _hints
from kancil._extras import require as _require

if _typing.TYPE_CHECKING:
    from kancil.sonnx._api import (
        Backend,
        SingaBackend,
        SingaFrontend,
        SingaRep,
        SONNXModel,
        export,
        get_op,
        load,
        prepare,
        run_node,
        save,
        to_onnx,
    )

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


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise _hints.no_attribute(f"module {__name__!r}", __name__, name, __all__)
    _require("onnx", "onnx")
    from kancil.sonnx import _api

    return getattr(_api, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
