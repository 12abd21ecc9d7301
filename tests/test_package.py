import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import kancil

PUBLIC = [m.name for m in pkgutil.iter_modules(kancil.__path__) if not m.name.startswith("_")]

KANCIL_CONV = """
import numpy as np
from kancil import autograd, tensor
ones = tensor.from_numpy(np.ones((2, 16, 5, 5)))
print(tensor.to_numpy(autograd.conv(ones, ones)).sum())
"""
TORCH_CONV = """
import torch
ones = torch.ones(2, 16, 5, 5)
print(torch.nn.functional.conv2d(ones, ones).sum().item())
"""


def python(code):
    """The words that `code` prints in a new interpreter, which must not warn."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    "steps",
    [(KANCIL_CONV, TORCH_CONV), (TORCH_CONV, KANCIL_CONV)],
    ids=["kancil first", "torch first"],
)
def test_kancil_and_torch_share_a_process(steps):
    pytest.importorskip("torch")
    assert python("".join(steps * 2)) == ["1600.0"] * 4


SCIKIT_LEARN = """
from sklearn import cluster, datasets
cluster.KMeans(2, n_init=1).fit(datasets.make_blobs(2000)[0])
"""
LARGE = {
    "kancil": "from kancil import tensor\n(tensor.ones((1024, 1024)) * 2).sum().item()\n",
    "torch": "import torch\n(torch.ones(1024, 1024) * 2).sum().item()\n",
    "sklearn": SCIKIT_LEARN,
}


@pytest.mark.parametrize(
    "order", ["kancil torch", "torch kancil", "kancil sklearn", "sklearn kancil torch"]
)
def test_libraries_share_one_team_of_threads(order, monkeypatch):
    for name in order.split():
        pytest.importorskip(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    count = "import os\nprint(len(os.listdir('/proc/self/task')))\n"
    counts = python("".join(LARGE[name] + count for name in order.split()))
    assert counts == ["2"] * len(order.split())


@pytest.mark.parametrize(("given", "found"), [(None, "GNU True"), ("intel", "intel False")])
def test_mkl_is_never_left_between_two_runtimes(given, found, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.delenv("MKL_THREADING_LAYER", raising=False)
    if given:
        monkeypatch.setenv("MKL_THREADING_LAYER", given)
    assert found.split() == python(
        "import ctypes, os, kancil\n"
        "print(os.environ['MKL_THREADING_LAYER'], hasattr(ctypes.CDLL(None), 'omp_get_thread_num'))"
    )


def test_the_library_imports_nothing_but_numpy():
    added = python(
        "import sys, numpy\n"
        "before = set(sys.modules)\n"
        f"from kancil import {', '.join(PUBLIC)}\n"
        "print(*set(sys.modules) - before)"
    )
    # Cython's modules, NumPy's among them, register helper modules of their own.
    packages = {name.split(".")[0] for name in added if "cython" not in name}
    # That list lacks a module that Python 3.15's own build writes.
    assert packages - sys.stdlib_module_names - {"numpy", "_missing_stdlib_info"} == {"kancil"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_module_imports_alone_and_lists_its_names(name):
    exported = python(f"import kancil.{name} as m; from kancil.{name} import *; print(*m.__all__)")
    assert exported
    assert len(exported) == len(set(exported))


def test_the_package_carries_its_type_marker_and_the_credit_for_the_digits():
    folder = Path(kancil.__file__).parent
    assert (folder / "py.typed").is_file()
    credit = (folder / "data" / "digits" / "README.md").read_text()
    assert "Alpaydin" in credit
    assert "CC BY 4.0" in credit


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_another_onednn_that_was_loaded_first_does_not_replace_ours(tmp_path, scope):
    other, source = tmp_path / "libdnnl.so.3", tmp_path / "other.c"
    source.write_text("const int* dnnl_version() { static int v[8] = {3, 99}; return v; }")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{other.name}", source, "-o", other])
    words = python(
        f"import ctypes; ctypes.CDLL({str(other)!r}, ctypes.{scope})\n"
        f"try: exec({KANCIL_CONV!r})\n"
        "except ImportError as error: print(error)"
    )
    if scope == "RTLD_LOCAL":
        assert words == ["1600.0"]
    else:
        assert f"{other}," in words
