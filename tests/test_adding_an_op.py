"""The function that the manual walks through is in two source files, and needs no more."""

import textwrap

import numpy as np
import pytest

from kancil import _debug, autograd, model, tensor
from oracle import assert_close, elementwise, terms
from test_docs import FENCE, PAGES, ROOT

X = np.linspace(-120, 120, 96, dtype=np.float32).reshape(2, 48)


class Doubled(model.Model):
    def forward(self, x):
        return autograd.logsigmoid(x) * 2

    def train_one_batch(self, x):
        return autograd.grad(self.forward(x), [x])[0]


def test_the_page_shows_all_of_its_source():
    shown = {
        kind: textwrap.dedent(code) for kind, code in FENCE.findall(PAGES["docs/adding-an-op.md"])
    }
    sources = [*ROOT.glob("python/**/*.py*"), *ROOT.glob("cpp/**/*.*")]
    texts = {
        str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
        for path in sources
        if path.suffix != ".pyc" and path.parent.name != "pytorch"  # it names PyTorch's function
    }
    rest = {
        path: text.replace(shown[path.rpartition(".")[2]], "").count("logsigmoid")
        for path, text in texts.items()
        if "logsigmoid" in text
    }
    in_all = 1
    assert rest == {"cpp/simd/elementwise.cpp": 0, "python/kancil/autograd/_functions.py": in_all}


def test_it_differentiates():
    expected = elementwise.logsigmoid(np.float64(X)).pullback(terms(np.full(X.shape, 2)))[0]
    for use_graph in False, True:
        net = Doubled()
        net.graph(use_graph)
        assert_close(net(tensor.from_numpy(X)), expected, 1e-6)


def test_it_fuses():
    net, x = Doubled(), tensor.from_numpy(X)
    net.compile([x], is_train=False, use_graph=True)
    net(x)
    with _debug.trace() as steps:
        y = net(x)
    assert [step.kernel for step in steps] == ["expression"]
    assert_close(y, elementwise.logsigmoid(np.float64(X)).output * 2, 1e-6)


def test_it_exports(tmp_path):
    onnxruntime, sonnx = map(pytest.importorskip, ("onnxruntime", "kancil.sonnx"))
    proto = sonnx.export(Doubled(), [tensor.from_numpy(X)], tmp_path / "net.onnx")
    [y] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"input": X})
    assert_close(y, elementwise.logsigmoid(np.float64(X)).output * 2, 1e-6)
