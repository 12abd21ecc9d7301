"""Reports each piece of a user's code that a body runs, just before it first does."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from kancil import _core
from kancil._engine.mode import current
from kancil._graph.kinds import is_library

T = TypeVar("T")
_ASIDE = ("logging", "warnings", "_py_warnings", "importlib")


def _is_aside(frame: FrameType) -> bool:
    """Whether it prints, logs, imports or collects garbage, which need not be repeated."""
    code = frame.f_code
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _ASIDE:
        return True
    if code.co_name in ("write", "flush"):
        stream = frame.f_locals.get("self")
        return isinstance(stream, io.IOBase) or stream is sys.stdout or stream is sys.stderr
    return code.co_name == "__del__" or code in [getattr(f, "__code__", 0) for f in gc.callbacks]


class _Tracing:
    """The thread's trace function, as an attribute."""

    function = property(lambda _: sys.gettrace(), lambda _, function: sys.settrace(function))


class _Observer:
    def __init__(self, report: Callable[[CodeType, dict[str, Any]], None]) -> None:
        self._report = report
        self._scope = current.scope
        self._outer = sys.gettrace()
        self._seen: dict[tuple[int, int], CodeType] = {}

    def __call__(self, frame: FrameType, event: Any, argument: object) -> Any:
        key = id(frame.f_code), id(frame.f_globals)
        # Operators and initializers run in other scopes.
        if key not in self._seen and current.scope is self._scope:
            module = str(frame.f_globals.get("__name__"))
            if is_library(module) or module.startswith("namedtuple_"):
                self._seen[key] = frame.f_code
            elif not self._within_aside(frame):
                self._seen[key] = frame.f_code
                self._report(frame.f_code, frame.f_globals)
        if self._outer is None:
            return None
        # A debugger or coverage tool still gets its events, and may put itself back as it does.
        local = self._outer(frame, event, argument)
        sys.settrace(self)
        return local

    def _within_aside(self, frame: FrameType | None) -> bool:
        while frame and frame.f_code is not observe.__code__:
            if _is_aside(frame):
                return True
            frame = frame.f_back
        return False


def observe(
    function: Callable[[], T], report: Callable[[CodeType, dict[str, Any]], None]
) -> tuple[T, bool]:
    """The function's result, and whether all that it ran was reported, with its globals."""
    observer = _Observer(report)
    with _core.Setting(_Tracing(), "function", observer, None, None):
        return function(), sys.gettrace() is observer
