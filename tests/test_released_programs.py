"""The programs that a release's manual shows still run, and pass their own assertions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TEXT = Path(__file__).with_name("programs-0.1.0.md").read_text(encoding="utf-8")
PROGRAMS = dict(re.findall(r"^## (\S+)\n\n```python\n(.*?)^```$", TEXT, re.MULTILINE | re.DOTALL))


def test_none_is_passed_over():
    assert len(PROGRAMS) == TEXT.count("```python") > 0


@pytest.mark.parametrize("page", PROGRAMS)
def test_it_runs_without_a_warning(page, tmp_path):
    command = [sys.executable, "-W", "error", "-c", PROGRAMS[page], "pictures"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
