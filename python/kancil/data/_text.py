"""Text files that users wrote. Only `naming` puts the file's name in an error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def decoded(content: bytes, errors: str = "strict", remedy: str = "UTF-8") -> str:
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not Unicode: save the file as {remedy}") from None


def read_text(path: Path, most_mib: int, errors: str = "strict") -> str:
    """With every line ended by a newline alone."""
    if path.stat().st_size > most_mib << 20 or not path.is_file():
        raise ValueError(f"must be a regular file of at most {most_mib} MiB")
    return decoded(path.read_bytes(), errors).replace("\r\n", "\n").replace("\r", "\n")
