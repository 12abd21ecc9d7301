"""A file that declares one batch size gives each sample of another its own result, or refuses."""

import numpy as np
import pytest

from kancil import sonnx
from kancil.tensor import from_numpy as T
from sonnx.helpers import assert_close, model_of, node, noise, runtime

SHAPE = (4, 2, 2)
STORED = {
    "rows": [1, 4, -1],
    "kept": [0, 4, -1],
    "inferred": [-1, 4, 4],
    "line": [1, -1],
    "back": [-1, 4, 2, 2],
    "sizes": [1, 4, 4, 4],
    "zero": [0],
    "one": [1],
    "minus": [-1],
    "far": [-99],
    "shift": [1, 0, 0, 0, -1, 0, 0, 0],
    "w": noise(4, 4, 1, 1),
    "table": noise(4, 1, 1, 1),
}


def through(shape):
    softmax = node("Softmax", "a", "b", axis=-1)
    return [node("Reshape", f"x,{shape}", "a"), softmax, node("Reshape", "b,back")]


def turned(only):
    order = [1, 0, 2, 3]
    return [node("Transpose", "x", "a", perm=order), only, node("Transpose", "b", perm=order)]


APART = {
    "a reshape that keeps the batch": through("kept"),
    "a reshape that infers it": through("inferred"),
    "another axis holds it for a while": turned(node("Softmax", "a", "b", axis=0)),
    "shapes": [node("Flatten", "x", "a"), node("Shape", "x", "s"), node("Reshape", "a,s")],
    "layers": [node("Conv", "x,w", "a"), node("Slice", "a,minus,far,one,minus")],
    "chunks": [node("SplitToSequence", "x", "s", axis=1), node("SequenceAt", "s,minus")],
}
MIXING = {
    "a reshape that names the batch": through("rows"),
    "one row of all samples": through("line"),
    "an output of one row": [node("Reshape", "x,line")],
    "a softmax": [node("Softmax", "x", axis=0)],
    "a softmax after a transposition": turned(node("Softmax", "a", "b", axis=1)),
    "a pool": [
        node("Transpose", "x", "a", perm=[2, 1, 0, 3]),
        node("MaxPool", "a", "b", kernel_shape=[3, 1], pads=[1, 0, 1, 0]),
        node("Transpose", "b", perm=[2, 1, 0, 3]),
    ],
    "a mean": [node("ReduceMean", "x", "m"), node("Sub", "x,m")],
    "the first sample": [node("Gather", "x,zero", "a"), node("Add", "x,a")],
    "a resize": [
        node("Resize", "x,,,sizes", "a"),
        node("GlobalMaxPool", "a", "b"),
        node("Add", "x,b"),
    ],
    "a reversal": [node("Slice", "x,minus,far,zero,minus")],
    "a shift": [node("Pad", "x,shift")],
    "a constant as long as the new batch": [node("Add", "x,table")],
    "products of samples": [node("Flatten", "x", "a"), node("Gemm", "a,a", transB=1)],
    "a sequence of samples": [node("SplitToSequence", "x", "s"), node("SequenceAt", "s,minus")],
    "shapes that depend on values": [node("NonZero", "x")],
}


@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_run(name):
    proto, x = model_of(APART[name], [1, *SHAPE], **STORED), noise(4, *SHAPE)
    expected = np.concatenate([runtime(proto, sample[None])[0] for sample in x])
    assert_close(sonnx.prepare(proto).run([x])[0], expected)
    net = sonnx.SONNXModel(proto)
    net.compile([T(x[:1])], is_train=False, use_graph=True)
    for count in (4, 2, 4):
        assert_close(net(T(x[:count]))[0], expected[:count])


@pytest.mark.parametrize("name", MIXING)
def test_samples_that_would_mix_are_refused(name):
    proto, x = model_of(MIXING[name], [1, *SHAPE], **STORED), noise(4, *SHAPE)
    rep, net = sonnx.prepare(proto), sonnx.SONNXModel(proto)
    assert_close(rep.run([x[:1]])[0], runtime(proto, x[:1])[0])
    for run in (lambda: rep.run([x]), lambda: net.forward(T(x))):
        with pytest.raises(ValueError, match="batch of 1 built in, and for one of 4"):
            run()


def test_a_squeeze_may_drop_a_batch_of_one():
    x, stored = noise(4, *SHAPE), {"m": noise(4, 4), "column": noise(4, 1), "zero": [0]}
    pooled = [node("GlobalMaxPool", "x", "p"), node("Squeeze", "p", "a")]
    for nodes in (
        [node("MatMul", "a,m", "b"), node("Tanh", "b", "c"), node("Softmax", "c")],
        [node("MatMul", "a,column", "b"), node("Neg", "b")],
    ):
        proto = model_of(pooled + nodes, [1, *SHAPE], **stored)
        expected = np.stack([runtime(proto, sample[None])[0] for sample in x])
        assert_close(sonnx.prepare(proto).run([x])[0], expected)
    for last in (
        node("Softmax", "a", axis=0),
        node("ReduceSum", "a,zero", keepdims=0),
        node("MatMul", "m,a"),
        node("Transpose", "a"),
    ):
        with pytest.raises(ValueError, match="batch of 1 built in"):
            sonnx.prepare(model_of([*pooled, last], [1, *SHAPE], **stored)).run([x])


def test_a_smaller_batch_is_checked_too():
    x = noise(4, *SHAPE)
    proto = model_of(through("kept"), x.shape, **STORED)
    assert_close(sonnx.prepare(proto).run([x[:1]])[0], runtime(proto, x)[0][:1])
    for nodes, stored in ((through("s"), {"s": [4, 4, -1]}), ([node("Add", "x,table")], {})):
        with pytest.raises(ValueError, match="batch of 4 built in"):
            sonnx.prepare(model_of(nodes, x.shape, **STORED, **stored)).run([x[:1]])
