"""`from_module` and `state_dict`."""

import copy
import logging
import types

import numpy as np
import pytest

import kancil
from kancil import autograd, inference, model, opt, tensor
from pytorch.harness import assert_close, torch, widened
from pytorch.test_loops import Reverse, hooked, small

nn, F = torch.nn, torch.nn.functional


def given(t):
    return tensor.from_numpy(t.numpy())


def taken(t):
    return torch.from_numpy(np.array(t))


class Trainer(model.Model):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def train_one_batch(self, x, y):
        self.optimizer(loss := autograd.softmax_cross_entropy(self.net(x), y))
        return loss


@pytest.mark.parametrize("use_graph", [False, True])
def test_it_trains_as_the_module_does_and_gives_its_weights_back(use_graph):
    torch.manual_seed(0)
    module = small()
    module[3].bias.requires_grad_(False)
    twin, x = widened(module), torch.randn(4, 3, 9, 9)
    net = kancil.pytorch.from_module(module, [x])
    assert list(net.get_params()) == [name for name, _ in module.named_parameters()]
    assert set(net.get_states()) == set(module.state_dict())
    trainer, optimizer = Trainer(net), torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    trainer.set_optimizer(opt.SGD(0.1, momentum=0.9))
    trainer.compile([given(x)], use_graph=use_graph)
    for n in (4, 4, 3, 4):
        x, y = torch.randn(n, 3, 9, 9), torch.arange(n)
        trainer(given(x), given(y.int()))
        optimizer.zero_grad(), F.cross_entropy(twin(x.double()), y).backward(), optimizer.step()
    if use_graph:
        assert [step.guards is not None for step in trainer._replayer.recorded] == [True] * 2
    module.load_state_dict(kancil.pytorch.state_dict(net))
    for pair in zip(module.state_dict().values(), twin.state_dict().values(), strict=True):
        assert_close(*pair)
    trainer.eval(), twin.eval()
    x = torch.randn(2, 3, 12, 7)
    assert_close(taken(trainer(given(x))), twin(x.double()).detach())


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.out.weight = self.words.weight
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("shift", torch.arange(4.0), persistent=False)
        self.gain = torch.tensor([2.0])

    def forward(self, words, mask):
        self.calls = self.calls + 1
        h = (self.words(words) + self.shift).masked_fill(mask[..., None], 0)
        return {"scores": self.out(h) * self.gain, "rest": (h.argmax(-1), None)}


def test_structures_ties_and_buffers(tmp_path):
    module, inputs = (
        Several().eval(),
        [torch.tensor([[1, 6, 2]]), torch.tensor([[False, True, False]])],
    )
    net = kancil.pytorch.from_module(module, inputs)
    found, expected = net(given(inputs[0].int()), given(inputs[1].float())), module(*inputs)
    assert_close(taken(found["scores"]), expected["scores"].detach())
    assert np.array(found["rest"][0]).tolist() == expected["rest"][0].tolist()
    net.save_states(tmp_path / "net.zip")
    again = kancil.pytorch.from_module(Several(), inputs)
    again.load_states(tmp_path / "net.zip")
    torch.testing.assert_close(kancil.pytorch.state_dict(again), dict(module.state_dict()))


def test_it_exports_for_serving_without_pytorch(tmp_path):
    module, x = small().eval(), torch.randn(2, 3, 9, 9)
    kancil.sonnx.export(kancil.pytorch.from_module(module, x), [given(x)], tmp_path / "net.onnx")
    served = kancil.sonnx.SONNXModel(tmp_path / "net.onnx")
    served.eval()
    assert_close(taken(served(given(x))[0]), module(x).detach())


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.cumprod(0), "cumprod"),
        (Reverse.apply, "autograd.Function Reverse"),
        (hooked, "backward hook"),
        (lambda x: setattr(x, "data", x * 2) or x, "assignment to `.data`"),
        (lambda x: types.SimpleNamespace(y=x), "returns a SimpleNamespace"),
        (lambda x: x if x.sum() > 0 else -x, "without values"),
        (lambda x: x * __import__("random").random(), "Python's random"),
        (lambda x: x * np.random.rand(), "Python's random"),
    ],
)
def test_what_it_cannot_take_raises(forward, message):
    module = nn.Module()
    module.forward = forward
    with pytest.raises(NotImplementedError, match=f"from_module.*{message}"):
        kancil.pytorch.from_module(module, [torch.ones(3)])


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2))
        self.register_buffer("earlier", torch.ones(2))

    def forward(self, x):
        y, self.earlier, self.last = self.earlier, self.last, x.detach()
        return y


def test_buffers_that_are_assigned_from_each_other():
    net = kancil.pytorch.from_module(Delay().eval(), [torch.ones(2)])
    assert [np.array(net(given(torch.full([2], n))))[0] for n in (2.0, 3.0, 4.0)] == [1, 0, 2]
    with pytest.raises(NotImplementedError, match="last another shape"):
        net(given(torch.ones(1)))


def test_a_hook_on_a_parameter_raises():
    module = nn.Linear(2, 2)
    module.bias.register_hook(torch.neg)
    with pytest.raises(NotImplementedError, match="backward hook of 'bias'"):
        kancil.pytorch.from_module(module, [torch.ones(2)])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_weight_that_each_forward_derives_and_a_copy_of_the_model():
    module, x = nn.utils.weight_norm(nn.Linear(2, 3)).eval(), torch.randn(4, 2)
    net = kancil.pytorch.from_module(module, [x])
    twin, expected = copy.deepcopy(net), module(x).detach()
    net.get_params()["weight_g"].set_value(0)
    assert_close(taken(net(given(x))), module.bias.detach().expand(4, 3))
    assert_close(taken(twin(given(x))), expected)


def test_a_weight_that_was_derived_only_once_raises():
    module = nn.Linear(2, 2)
    module.turned = module.weight.t()
    module.forward = types.MethodType(lambda self, x: x @ self.turned, module)
    with pytest.raises(NotImplementedError, match="from_module"):
        kancil.pytorch.from_module(module, [torch.ones(2)])


def test_reads_and_writes_through_data():
    module = nn.Module().eval()
    module.register_buffer("gain", torch.ones(2))
    module.forward = types.MethodType(lambda self, x: self.gain.data.mul_(2) * x.data, module)
    net = kancil.pytorch.from_module(module, [torch.ones(2)])
    assert [np.array(net(given(torch.ones(2))))[0] for _ in range(2)] == [2, 4]


def test_bad_arguments():
    with pytest.raises(TypeError, match="ndarray"):
        kancil.pytorch.from_module(small(), [np.ones(3)])
    with pytest.raises(TypeError, match="from_module made"):
        kancil.pytorch.state_dict(model.Model())


def test_it_is_quantized_from_labelled_batches_without_logging(caplog, monkeypatch):
    pytest.importorskip("onnx")
    log = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    module, x = nn.Linear(8, 16), torch.randn(32, 5, 8)
    net = kancil.pytorch.from_module(module, (x,))
    y = inference.quantize(net, [(x.numpy(), np.zeros(32))])(given(x))
    np.testing.assert_allclose(y.numpy(), module(x).detach(), atol=0.3)
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING]
