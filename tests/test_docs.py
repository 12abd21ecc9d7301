"""The manual's code runs, its links lead somewhere, and the names that it gives exist."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import kancil

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script(text):
    """The Python blocks, each on the lines that it has in the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if script(text)])
def test_the_code_runs(page, tmp_path):
    if "import torch" in script(PAGES[page]):
        pytest.importorskip("torch")
    command = [sys.executable, "-W", "error", "-c", script(PAGES[page])]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", PAGES[page]))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_names_exist():
    pattern = rf"`({'|'.join(kancil.__all__)})\.(?!yaml`)(\w+)"
    names = {name for text in PAGES.values() for name in re.findall(pattern, text)}
    assert ("autograd", "conv") in names
    assert {(m, name) for m, name in names if not hasattr(getattr(kancil, m), name)} == set()


def reference():
    return runpy.run_path(str(ROOT / "tools" / "reference"))["page"]()


def test_the_reference_is_current():
    assert PAGES["docs/reference.md"] == reference(), "run python tools/reference"
    assert " at 0x" not in PAGES["docs/reference.md"]


@pytest.mark.parametrize(
    "public", [kancil.tensor.zeros, kancil.layer.ReLU, kancil.model.Model.eval]
)
def test_the_reference_needs_every_docstring(public, monkeypatch):
    monkeypatch.setattr(public, "__doc__", None)
    with pytest.raises(ValueError, match=f"{public.__name__} has no docstring"):
        reference()


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]
