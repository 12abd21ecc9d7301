"""What the label columns of a table mean: one class, several labels, or numbers."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil.data._arrays import MOST_CLASSES
from kancil.data._source import listed

_MOST_VALUES = 1 << 28
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_NO_FRACTION = re.compile(r"(?<=\d)[.,]0*$")  # pandas writes 7 as 7.0
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FORMATTED = re.compile(r"[-+($€£¥\s]*\d[\d.,'\s]*[-)%$€£¥]?|[-+]?inf|[-?]", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?[^\d\s]+")
_FAILED = re.compile(r"nan|#.*[!?]|#n/a", re.IGNORECASE)
_LIST = re.compile(r"\[(('[^'\\;\n]*'|0|[1-9]\d*)(, ?|(?=\])))*\]")  # as pandas writes it
_INDICES = re.compile(r"[\d, ]*")
_PLURALS = ("tags", "labels", "classes", "categories")
_MISSING = re.compile(r"|nan|n/a|na|null|#.*[!?]|#n/a", re.IGNORECASE)
_FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_OF_LABELS = re.compile(r"(label|class|categor(y|ie)|tag|target|y)(e?s)?([ _-]?(id|name|index))?")
_OF_CLASSES = re.compile(r".*(label|class|categor|diagnos|digit|type).*")
_OF_NUMBERS = re.compile(r"(.*[ _-])?(age|count|score|price|weight|height|angle|year|rating)s?")
_SAY = "say which by --label-kind classes or numbers, or in Python by label_kind"
_WHICH = "say which by --labels, or in Python by labels"

Columns = Mapping[str, Sequence[str]]


class Targets(NamedTuple):
    labels: NDArray[Any]
    names: list[str]


def targets(columns: Columns, lines: Sequence[int], kind: str | None, commas: bool) -> Targets:
    """With `commas`, a comma in a number is known to be its decimal point."""
    if len(columns) == 1 and kind in (None, "multi"):
        ((name, cells),) = columns.items()
        if all(map(_LIST.fullmatch, cells)):
            cells = [";".join(map(str, ast.literal_eval(cell))) for cell in cells]
            return _of_words(name, cells, lines, "multi")
        joined = any("," in cell for cell in cells) and all(map(_INDICES.fullmatch, cells))
        if joined and (kind or name.lower() in _PLURALS):
            return _of_words(name, cells, lines, "multi")
    numbers = {name: _numbers(name, cells, lines, commas) for name, cells in columns.items()}
    if len(columns) == 1:
        ((name, cells),) = columns.items()
        if (values := numbers[name]) is None or (kind == "multi" and not _are_flags(values)):
            return _of_words(name, cells, lines, kind)
        if (kind or _kind_of(name, values)) == "classes":
            if (values % 1).any() or np.abs(values).max() >= 1e15:  # codes: 1.1 is not 1.10
                return _of_words(name, cells, lines, "classes")
            return _of_whole_numbers(cells, values)
    elif words := [name for name, values in numbers.items() if values is None]:
        odd = next(cell for cell in columns[words[0]] if not _is_number(cell))
        raise ValueError(
            f"may have its labels in {listed([*columns], 10)}, and {words[0]!r} has {odd!r}, "
            f"which is no number: {_WHICH}"
        )
    table = np.stack([values for values in numbers.values() if values is not None], 1)
    if kind is None and len(columns) > 1:
        for name, values in zip(columns, table.T, strict=True):
            if not (_are_flags(values) or _are_amounts(name, values)):
                raise ValueError(
                    f"may have its labels in {listed([*columns], 10)}, and {name!r} has whole "
                    f"numbers, which may be no amounts: {_WHICH}. For all, give the kind numbers"
                )
    one_hot = _are_flags(table) and len(columns) > 1 and (table.sum(1) == 1).all()
    if one_hot and kind in (None, "classes"):
        return Targets(table.argmax(1), [*columns])
    if kind == "classes":
        raise ValueError(f"{listed([*columns])} do not mark one class in each row")
    return Targets(table, [*columns])


def likeliest(columns: Columns) -> Columns:
    """The one column that is named as labels are, or else all."""
    named = [name for name in columns if _OF_LABELS.fullmatch(name.lower()) and name.lower() != "y"]
    return {named[0]: columns[named[0]]} if len(named) == 1 else columns


def _are_flags(values: NDArray[Any]) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _are_amounts(name: str, values: NDArray[Any]) -> bool:
    return bool((values % 1).any() or _OF_NUMBERS.fullmatch(name.lower()))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _FLAGS


def _numbers(
    name: str, cells: Sequence[str], lines: Sequence[int], commas: bool
) -> NDArray[np.float64] | None:
    """None for a column of words."""
    cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
    odd = [i for i, cell in enumerate(cells) if not _is_number(cell)]
    # A few slips among many different numbers must not turn those into classes.
    slips = 10 * len(odd) < len(cells) and 2 * len(set(cells)) > len(cells)
    if odd and len(odd) < len(cells) and (slips or all(_MISSING.fullmatch(cells[i]) for i in odd)):
        raise ValueError(f"line {lines[odd[0]]}: {name!r} is {cells[odd[0]]!r}, and not a number")
    if odd:
        return None
    usual, other = ",." if commas else ".,"
    marked = [cell for cell in cells if other in cell]
    if marked and (any(usual in x for x in cells) or all(map(_GROUPED.fullmatch, marked))):
        raise ValueError(
            f"the {other!r} in {marked[0]!r} of {name!r} may mark thousands or decimals: save the "
            f"numbers with {usual!r} for decimals, and no separators for thousands"
        )
    return np.array([float(_FLAGS.get(x.lower(), x.replace(",", "."))) for x in cells])


def _kind_of(name: str, values: NDArray[Any]) -> str:
    distinct = np.unique(values)
    if _are_amounts(name, distinct):
        return "numbers"
    counts_up = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    if len(distinct) <= 2 or _OF_CLASSES.fullmatch(name.lower()):
        return "classes"
    if counts_up and 2 * len(distinct) <= len(values):
        return "classes"
    raise ValueError(
        f"{name!r} has whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which may be "
        f"classes or amounts: {_SAY}"
    )


def _of_whole_numbers(cells: Sequence[str], values: NDArray[Any]) -> Targets:
    """Classes in the order of their values, and named as they are written: 007 is not 7."""
    value_of = dict(zip(cells, values.tolist(), strict=True))
    flags = {value_of[x]: x.lower() for x in reversed(value_of) if x.lower() in _FLAGS}
    keys = {x: (n, flags.get(n) or _NO_FRACTION.sub("", x)) for x, n in value_of.items()}
    index = {key: i for i, key in enumerate(sorted({*keys.values()}))}
    return Targets(np.array([index[keys[x]] for x in cells]), [name for _, name in index])


def _check_words(name: str, cells: Sequence[str], lines: Sequence[int], plural: bool) -> None:
    """What a spreadsheet shows of a number, or of a failed formula, is no class."""
    forms = [_FORMATTED, _MISSING, *[_WITH_UNIT] * bool(_OF_NUMBERS.fullmatch(name.lower()))]
    amounts = not (plural or _OF_CLASSES.fullmatch(name.lower())) and all(
        _is_number(cell) or any(form.fullmatch(cell) for form in forms) for cell in set(cells)
    )
    for cell, line in zip(cells, lines, strict=True):
        if _FAILED.fullmatch(cell) or (amounts and not _is_number(cell)):
            raise ValueError(
                f"line {line}: {name!r} is {cell!r}: write a plain number or a class there, or if "
                "that is one, say so by --label-kind classes, or in Python by label_kind"
            )


def _of_words(name: str, cells: Sequence[str], lines: Sequence[int], kind: str | None) -> Targets:
    if kind == "numbers":
        raise ValueError(f"{name!r} has words, such as {max(cells)!r}, and not only numbers")
    plural = name.lower() in _PLURALS
    if kind is None:
        _check_words(name, cells, lines, plural)
    marks = next((x for x in ";|," if any(x in cell for cell in cells)), " ")
    tags = {cell: {tag.strip() for tag in cell.split(marks)} - {""} for cell in set(cells)}
    uses = Counter(tag for each in tags.values() for tag in each)
    # Class names have spaces and commas too, but then no part of one is another class.
    alone = {tag for each in tags.values() if len(each) == 1 for tag in each}
    recurring = {tag for tag, count in uses.items() if count > 1}
    evident = recurring if marks in ";|" or (plural and marks == ",") else recurring & alone
    if kind == "multi" or (kind is None and evident and (marks != " " or plural)):
        names = {tag: i for i, tag in enumerate(sorted(uses))}
        if len(names) * len(cells) > _MOST_VALUES:
            raise ValueError(f"its rows times its labels are past the limit of {_MOST_VALUES:,}")
        table = np.zeros((len(cells), len(names)), np.float32)
        for row, cell in zip(table, cells, strict=True):
            row[[names[tag] for tag in tags[cell]]] = 1
        return Targets(table, [*names])
    if "" in tags:
        raise ValueError(f"line {lines[cells.index('')]}: {name!r} is empty")
    if len(tags) > MOST_CLASSES:
        raise ValueError(f"has {len(tags):,} classes, past the limit of {MOST_CLASSES:,}")
    index = {cell: i for i, cell in enumerate(sorted(tags))}
    return Targets(np.array([index[cell] for cell in cells]), [*index])
