"""Kancil 0.1 made other tensors of a file its parameters. Its checkpoints still open whole.

With that release, `python -m sonnx.test_checkpoints` in `tests` writes the one that is read here.
"""

from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from kancil import model, opt
from kancil.tensor import from_numpy as T
from sonnx.helpers import Classifier, assert_close, model_of, node, noise

RELEASED = Path(__file__).with_name("imported-0.1.0.zip")
X, Y = noise(4, 2, 3), np.arange(4)


def imported():
    """The release trained the stand-in for a scale, and not the table."""
    nodes = [
        node("Constant", "", "ones", value=numpy_helper.from_array(np.ones(3, "f"))),
        node("Add", "x,table", "placed"),
        node("LayerNormalization", "placed,ones", "normal"),
        node("Flatten", "normal", "flat"),
        node("Gemm", "flat,W"),
    ]
    net = Classifier(model_of(nodes, ["n", 2, 3], table=noise(1, 2, 3), W=noise(6, 4)))
    net.set_optimizer(opt.SGD(0.1, 0.9))
    net.compile([T(X)], use_graph=True)
    return net


def outputs(net):
    return np.array([np.array(net(T(X), T(Y))[0]) for _ in range(3)])


def test_a_released_checkpoint_resumes_and_is_saved_again(tmp_path):
    net = imported()
    assert set(net.get_params()) == {"table", "W"}
    net.save_states(tmp_path / "fresh.zip", optimizer=net.optimizer)
    fresh = outputs(net)
    expected = net.load_states(RELEASED, optimizer=net.optimizer)["next"]
    net.save_states(tmp_path / "again.zip", optimizer=net.optimizer)
    assert_close(outputs(net), expected)
    other = imported()
    other.load_states(tmp_path / "again.zip", optimizer=other.optimizer)
    assert_close(outputs(other), expected)
    net.load_states(tmp_path / "fresh.zip", optimizer=net.optimizer)
    assert_close(outputs(net), fresh)


def test_a_load_that_fails_leaves_the_parameters_as_they_were():
    net = imported()
    with pytest.raises(ValueError, match="another optimizer"):
        net.load_states(RELEASED, optimizer=opt.Adam())
    assert set(net.get_params()) == {"table", "W"}
    assert_close(outputs(net), outputs(imported()))


def test_it_loads_within_another_model(tmp_path):
    class Outer(model.Model):
        def __init__(self):
            self.inner = imported()

    first, second = Outer(), Outer()
    first.inner.load_states(RELEASED)
    first.save_states(tmp_path / "outer.zip")
    second.load_states(tmp_path / "outer.zip")
    assert set(second.get_params()) == {"inner.ones", "inner.W"}


if __name__ == "__main__":
    ahead, saved = imported(), imported()
    for each in (ahead, saved):
        outputs(each)
    saved.save_states(RELEASED, {"next": outputs(ahead)}, optimizer=saved.optimizer)
