"""Text for people, CSV and JSON. Users' names stay plain text in each."""

import csv
import io
import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

_JSON_MIB = 16

_T = TypeVar("_T")


def printable(text: object) -> str:
    """With escapes for what would end a line or a field, or steer a terminal."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c
        for c in str(text)
    )


def show(lines: Iterable[str]) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    out = io.StringIO()
    for row in rows:
        csv.writer(out).writerow(
            "'" + cell if isinstance(cell, str) and _is_formula(cell) else cell for cell in row
        )
    # Excel needs the byte-order mark to see UTF-8. Other readers are spared it where possible.
    return out.getvalue().encode("ascii" if out.getvalue().isascii() else "utf-8-sig")


def _is_formula(cell: str) -> bool:
    return cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))


def as_json(value: object) -> bytes:
    # The bytes of a path that are not UTF-8 come out as JSON's own escapes.
    return f"{json.dumps(value, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace")


def read_json(path: Path, parse: Callable[[Any], _T]) -> _T:
    if path.stat().st_size > _JSON_MIB << 20:
        raise ValueError(f"{path}: is past the limit of {_JSON_MIB} MiB")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: is not JSON: {error}") from None
    try:
        return parse(saved)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dimensions(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape))


def rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 10 else 2}f}"
