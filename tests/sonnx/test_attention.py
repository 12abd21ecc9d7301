"""Attention exports, and an imported transformer's attention is recognized."""

import numpy as np
import pytest

from kancil import autograd, sonnx, tensor
from sonnx.helpers import assert_close, model_of, node, noise, replayed_kernels, runtime
from sonnx.test_export import Function

KEEP = np.tri(5, 7, -1, dtype=bool)  # the first query sees nothing


def recorded(proto, *arrays):
    """The imported model's result, and the names of its kernels."""
    net, xs = sonnx.SONNXModel(proto), [tensor.from_numpy(array) for array in arrays]
    net.compile(xs, is_train=False, use_graph=True)
    return net(*xs)[0], [key[0] for key in replayed_kernels(net, *arrays).elements()]


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.5},
        {"causal": True, "scale": 0.2},
        {"mask": KEEP},
        {"mask": KEEP[:, 0:1] * -2.0},
        {"mask": np.where(KEEP, noise(5, 7), -np.inf), "causal": True},
    ],
)
def test_it_exports_with_the_batch_free_and_comes_back_fused(options):
    net = Function(lambda q, k, v: autograd.attention(q, k, v, **options))
    arrays = [noise(3, 2, 5, 8), noise(3, 1, 7, 8, seed=1), noise(3, 1, 7, 4, seed=2)]
    proto = sonnx.export(net, [x[:2] for x in arrays])
    net.eval()
    expected = net(*map(tensor.from_numpy, arrays))
    assert_close(runtime(proto, *arrays)[0], expected)
    y, kernels = recorded(proto, *arrays)
    assert_close(y, expected)
    assert kernels.count("attention") == 1


def masked(mask_of):
    return Function(lambda x, given: autograd.attention(x, x, x, mask=mask_of(given))).eval()


@pytest.mark.parametrize(
    ("mask_of", "message"),
    [
        (lambda given: np.tri(5), "holds only 0 and 1"),
        (lambda given: given, "holds only 0 and 1"),
        (lambda given: 1 - given.transpose(), "holds only 0 and 1"),
        (lambda given: given.as_type("int") + given.as_type("int"), "must hold only 0 and 1"),
    ],
    ids=["stored", "input", "computed", "int32"],
)
def test_export_refuses_the_masks_that_a_call_does(mask_of, message):
    net, arrays = masked(mask_of), [noise(2, 1, 5, 4), np.tri(5, dtype=np.float32)]
    with pytest.raises(ValueError, match=message):
        net(*map(tensor.from_numpy, arrays))
    with pytest.raises(ValueError, match=message):
        sonnx.export(net, arrays)


def test_export_refuses_a_comparison_as_a_mask_whatever_the_example():
    net = masked(lambda ids: (ids != 0).reshape(-1, 1, 1, 5))
    with pytest.raises(ValueError, match="holds only 0 and 1"):
        sonnx.export(net, [noise(2, 1, 5, 4), np.zeros((2, 5), np.int32)])


@pytest.mark.parametrize(
    "mask_of",
    [lambda n: (n > 2).as_type("int"), lambda n: n * -0.5, lambda n: (12 // n) * -0.5],
    ids=["kept", "added", "failing on zeros"],
)
def test_a_good_mask_exports_from_an_example_of_zeros(mask_of):
    net, x, n = masked(mask_of), noise(2, 1, 5, 4), np.int32([1, 2, 3, 4, 6])
    proto = sonnx.export(net, [x, 0 * n])
    assert_close(runtime(proto, x, n)[0], net(*map(tensor.from_numpy, (x, n))))


@pytest.mark.parametrize(("outputs", "fused"), [("y", 1), ("y,w", 0)])
def test_weights_that_stand_in_for_nan_reach_the_result(outputs, fused):
    nodes = [
        node("MatMul", "x,k", "s"),
        node("Add", "s,mask", "t"),
        node("Softmax", "t", "p"),
        node("IsNaN", "p", "nan"),
        node("Where", "nan,c,p", "w"),
        node("MatMul", "w,v"),
    ]
    mask, v = np.where(KEEP, 0, -np.inf).astype(np.float32), noise(2, 7, 3)
    v[1, 2, 0] = np.nan
    constants = {"k": noise(2, 4, 7), "v": v, "mask": mask, "c": np.float32([0.25])}
    proto, x = model_of(nodes, (2, 5, 4), outputs=outputs, **constants), noise(2, 5, 4)
    y, kernels = recorded(proto, x)
    assert_close(y, runtime(proto, x)[0])
    assert kernels.count("attention") == fused


@pytest.mark.parametrize("dynamo", [False, True], ids=["tracing", "dynamo"])
def test_pytorchs_transformers_import_fused(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    from sonnx.test_pytorch import exported

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.weighing = torch.nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            attend = torch.nn.functional.scaled_dot_product_attention
            x = self.encoder(x)
            x = self.weighing(x, x, x, key_padding_mask=x[..., 0] > 1)[0]
            h = x.reshape(-1, 5, 2, 4).transpose(1, 2)
            added, kept = x[:, None, None, :, 0], torch.tensor(KEEP[:, :5])
            causal = attend(h * h, h, h, is_causal=True)
            return attend(h, h, h, added) + attend(-h, h, h, kept) + causal

    torch.manual_seed(0)
    x = noise(3, 5, 8)
    path = exported(Layers().eval(), x.shape, tmp_path / "m.onnx", dynamo)
    y, kernels = recorded(path, x)
    assert_close(y, runtime(path, x)[0])
    assert kernels.count("attention") == 5
