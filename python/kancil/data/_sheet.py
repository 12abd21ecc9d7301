"""The cells of a CSV file, however a spreadsheet has saved it."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from kancil.data._layout import SUFFIXES
from kancil.data._text import decoded

_MOST_MIB = 256
_SAMPLE_ROWS = 50


class Sheet(NamedTuple):
    """Without its blank rows and columns."""

    columns: list[list[str]]
    lines: list[int]  # on which each row ends
    delimiter: str


def read_sheet(path: Path) -> Sheet:
    if path.stat().st_size > _MOST_MIB << 20:
        raise ValueError(f"is past the limit of {_MOST_MIB} MiB")
    text = unicodedata.normalize("NFC", decoded(path.read_bytes(), remedy='"CSV UTF-8"'))
    stated = re.match(r'"?sep=(.)"?(?=[\r\n])', text)
    text = text[stated.end() :] if stated else text
    delimiter = stated[1] if stated else max("\t;,", key=lambda x: _agreement(text, x))
    reader, rows, lines = _reader(text, delimiter), [], []
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append(cells)
                lines.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None
    while len(rows) > 1 and _is_title(rows[0]) and any(any(row[1:]) for row in rows[1:9]):
        del rows[0], lines[0]
    for row, line in zip(rows, lines, strict=True):
        if any(row[len(rows[0]) :]):
            raise ValueError(
                f"line {line} has {len(row)} cells, and the first {len(rows[0])}: "
                f"put a cell that contains {delimiter!r} in double quotes"
            )
        if any("\n" in cell or "\r" in cell for cell in row[-1:]) and line == lines[-1]:
            raise ValueError(f"the row that ends on line {line} seems to lack a closing quote")
    width = len(rows[0]) if rows else 0
    columns = ([row[i] if i < len(row) else "" for row in rows] for i in range(width))
    return Sheet([column for column in columns if any(column)], lines, delimiter)


def _is_title(row: list[str]) -> bool:
    """A file's name or stem alone is a row without labels."""
    return not any(row[1:]) and " " in row[0] and not row[0].lower().endswith(SUFFIXES)


def _reader(text: str, delimiter: str) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _agreement(text: str, delimiter: str) -> int:
    """The first rows that have as many cells as the first that has several."""
    widths = [len(row) for row in _reader(text[:20_000], delimiter) if row][:_SAMPLE_ROWS]
    return widths.count(next((width for width in widths if width > 1), 0))
