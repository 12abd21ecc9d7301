"""Errors for a wrong name or keyword that suggest the right one."""

from __future__ import annotations

import difflib
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

from kancil._engine import spellings

F = TypeVar("F", bound=Callable[..., Any])


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


@functools.lru_cache(256)
def _nearest(name: str, known: tuple[str, ...]) -> str | None:
    cased = sorted(known, key=lambda other: other[0].isupper() == name[:1].isupper())
    by_plain = {_plain(other): other for other in cased}
    close = difflib.get_close_matches(_plain(name), by_plain, 1, 0.65)
    return by_plain[close[0]] if close else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message, which may be empty."""
    nearest = _nearest(name, tuple(other for other in known if other[:1] not in "_"))
    return f"; did you mean {nearest}?" if nearest else ""


def no_attribute(title: str, kind: str, name: str, known: Iterable[str]) -> AttributeError:
    """`kind` is a key of `spellings.NAMES`."""
    advice = spellings.NAMES.get(kind, {}).get(name)
    hint = f"; use {advice}" if advice else suggestion(name, known)
    return AttributeError(f"{title} has no attribute {name!r}{hint}")


def attribute_hints(kind: str) -> Callable[[object, str], Any]:
    """A class's `__getattr__`."""

    def __getattr__(self: object, name: str) -> Any:
        if name[:1] == "_" or hasattr(type(self), name):  # a property has its own message
            return object.__getattribute__(self, name)
        raise no_attribute(f"{type(self).__name__!r} object", kind, name, dir(self))

    return __getattr__


def _no_keyword(op: str, keyword: str, known: list[str]) -> TypeError:
    for meant in spellings.KEYWORDS.get(keyword, "").split():
        if meant in known:
            break
    else:
        if advice := spellings.ADVICE.get(keyword):
            return TypeError(f"{op}: takes no {keyword}; {advice}")
        meant = _nearest(keyword, tuple(known)) or ""
    hint = f"did you mean {meant}=? Its" if meant else "its"
    listing = f"{hint} keywords are {', '.join(known)}" if known else "it takes none"
    return TypeError(f"{op}: has no keyword {keyword}=; {listing}")


def keywords_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def keyword_hints(function: F) -> F:
    """For a function or a method. Its signature is read only if it is given keywords."""
    known = functools.cache(lambda: frozenset(keywords_of(function)))

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs and not known().issuperset(kwargs):
            wrong = next(keyword for keyword in kwargs if keyword not in known())
            raise _no_keyword(
                function.__name__, wrong, [name for name in keywords_of(function) if name != "self"]
            )
        return function(*args, **kwargs)

    open_ended = inspect.unwrap(function).__code__.co_flags & inspect.CO_VARKEYWORDS
    return function if open_ended else cast("F", checked)


def with_hints(constructor: F) -> F:
    """Makes a call that does not fit the signature name the class, and the keyword meant."""
    signature = inspect.signature(constructor)
    _, *parameters = signature.parameters.values()
    known = keywords_of(constructor)[1:]
    by_position = ", ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(constructor)
    def checked(self: object, *args: Any, **kwargs: Any) -> None:
        op = type(self).__name__
        for keyword in kwargs:
            if keyword not in known:
                outer = [name for name in keywords_of(type(self).__init__)[1:] if name != keyword]
                raise _no_keyword(op, keyword, list(dict.fromkeys(known + outer)))
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            how = "it takes only keywords" if known else "it takes no arguments"
            how = f"it read {reprlib.repr(args)} as ({by_position})" if by_position else how
            raise TypeError(f"{op}: {error}; {how}") from None
        constructor(self, *args, **kwargs)

    return cast("F", checked)


def module_hints(namespace: dict[str, Any]) -> None:
    """Gives hints for a public module's names, and for its functions' keywords."""
    module, wrapped = namespace["__name__"], dict[object, Any]()
    for name in namespace["__all__"]:
        if inspect.isfunction(function := namespace.get(name)):
            namespace[name] = wrapped.setdefault(function, keyword_hints(function))
            if function.__name__ == name and namespace[name] is not function:
                namespace[name].__module__ = module  # where pickle looks for it

    def __getattr__(name: str) -> NoReturn:
        raise no_attribute(f"module {module!r}", module, name, namespace["__all__"])

    namespace.setdefault("__getattr__", __getattr__)
