"""All that is public must stay, so public_names.txt changes only on purpose.

It has an entry for each module, and for each class that adds names to those of its public bases.
"""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

import kancil

MODULES = {name: getattr(kancil, name) for name in kancil.__all__}


def visible(names):
    return {name for name in names if not name.startswith("_")}


def attributes(cls):
    """The names in Kancil's part of the class, and those that its methods assign to `self`."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("kancil."):
            names |= set(vars(base))
            functions = [inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f)]
            for function in functions:
                if function.__module__ == base.__module__:
                    names |= assigned(function)
    return visible(names)


@functools.cache
def assigned(function):
    return {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def surface():
    found = {title: set(module.__all__) for title, module in MODULES.items()}
    things = {f"{m}.{name}": getattr(MODULES[m], name) for m in MODULES for name in found[m]}
    classes = {title: thing for title, thing in things.items() if inspect.isclass(thing)}
    for title, cls in classes.items():
        bases = [base for base in cls.__mro__[1:] if base in classes.values()]
        found[title] = attributes(cls).difference(*map(attributes, bases))
    return {f"{title}.{name}" for title, names in found.items() for name in names}


def test_the_public_names_are_the_listed_ones():
    text = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8")
    entries = map(str.split, re.split(r"\n(?=\S)", text))
    assert surface() == {f"{title[:-1]}.{name}" for title, *names in entries for name in names}


@pytest.mark.parametrize("module", [kancil, *MODULES.values()], ids=lambda m: m.__name__)
def test_a_public_module_shows_nothing_else(module):
    submodules = [found.name for found in pkgutil.iter_modules(module.__path__)]
    assert visible([*vars(module), *submodules]) <= set(module.__all__)
