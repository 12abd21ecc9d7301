"""Text files that users wrote."""

import json
from pathlib import Path


def read_text(path: Path, most_mib: int, errors: str = "strict") -> str:
    """With every line ended by a newline alone. Its errors do not name the file."""
    if path.stat().st_size > most_mib << 20 or not path.is_file():
        raise ValueError(f"must be a regular file of at most {most_mib} MiB")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not Unicode: save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
