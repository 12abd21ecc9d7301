"""Generated bodies that read, copy, swap and update lasting tensors between their commits."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from graph.twins import Doubling, agree, without
from kancil import autograd, model, opt, tensor
from kancil._graph.passes.options import PASSES

SHAPE = (2, 3, 3, 3)


def descend(net, a, b):
    with autograd.enable_grad():
        hidden = autograd.tanh(autograd.conv(a.data, net.W, padding=1) + net.bias)
        net.optimizer(autograd.mse_loss(hidden, autograd.conv(b, net.W.data, padding=1)))


# Each takes the model and two tensors, and may give a new tensor.
STATEMENTS = {
    "sum": lambda net, a, b: autograd.tanh(a + b),
    "view": lambda net, a, b: a.reshape(-1).reshape(SHAPE),
    "clone": lambda net, a, b: a.clone(),
    "transpose": lambda net, a, b: a.transpose((0, 2, 1, 3)),
    "convolve": lambda net, a, b: autograd.relu(autograd.conv(a, net.W, padding=1) + b),
    "operator": lambda net, a, b: Doubling()(a)[0],
    "copy": lambda net, a, b: a.copy_data(b),
    "add to": lambda net, a, b: operator.iadd(a, b),
    "scale": lambda net, a, b: operator.imul(a, 0.5),
    "fill": lambda net, a, b: a.set_value(0.25),
    "draw": lambda net, a, b: a.uniform(-1, 1),
    "descend": descend,
}


class Scripted(model.Model):
    def __init__(self, script, returned):
        super().__init__()
        self.script, self.returned = script, returned

    def initialize(self, x, y):
        self.W = tensor.Tensor((3, 3, 3, 3), x.device, stores_grad=True).gaussian(0, 0.1)
        self.bias = tensor.Tensor(SHAPE, x.device, stores_grad=True)
        self.state = [tensor.random(SHAPE, x.device) for _ in range(2)]

    def forward(self, x, y):
        tensors = [*self.state, self.bias, x, y]
        with autograd.no_grad():
            for name, *picks in self.script:
                result = STATEMENTS[name](self, *(tensors[i % len(tensors)] for i in picks))
                tensors += [] if result is None else [result]
            return [tensors[i % len(tensors)] for i in self.returned]

    train_one_batch = forward


picks = st.integers(-3, 4)
scripts = st.lists(
    st.tuples(st.sampled_from(list(STATEMENTS)), picks, picks), min_size=4, max_size=12
)


@settings(max_examples=100)
@given(scripts, st.lists(picks, max_size=3), st.booleans(), st.sampled_from([None, None, *PASSES]))
def test_lasting_tensors_change_as_in_eager_mode(script, returned, training, off):
    def scenario(run):
        net = Scripted(script, returned)
        net.set_optimizer(opt.SGD(0.1, 0.5))
        net.initialize(run.normal(*SHAPE), None)
        net.train(training)
        net.graph(run.use_graph)
        run.models.append(net)
        for _ in range(3):
            arguments = run.normal(*SHAPE), run.normal(*SHAPE)
            run.see([net(*arguments), arguments, net.state])

    with without(off):
        agree(scenario)
