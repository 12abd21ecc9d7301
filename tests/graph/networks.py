"""Generated networks, and generated ways of using them."""

from dataclasses import dataclass

from hypothesis import strategies as st

from graph.twins import CLASSES, arrays
from kancil import autograd, layer, model, opt

SHAPE = (3, 6, 6)
NORMS = {
    "none": layer.Sequential,
    # On a dead channel, a tiny eps would magnify the rounding of the bias before it.
    "batch": lambda: layer.BatchNorm2d(eps=1e-2),
    "frozen": lambda: layer.BatchNorm2d(frozen=True),
    "instance": layer.InstanceNorm2d,
    "group": lambda: layer.GroupNorm(2),
}
ACTIVATIONS = {
    "relu": autograd.relu,
    "relu6": lambda x: autograd.clip(x, 0, 6),
    "clip": lambda x: autograd.clip(x, -0.5, 0.5),
    "none": lambda x: x,
    "tanh": autograd.tanh,
    "swish": autograd.swish,
}
CONVOLUTIONS = {
    "3x3": lambda width: layer.Conv2d(width, 3, padding=1, bias=False),
    "1x1": lambda width: layer.Conv2d(width, 1),
    "depthwise": lambda width: layer.Conv2d(width, 3, padding=1, group=width),
    "grouped": lambda width: layer.Conv2d(width, 3, padding=1, group=2),
    "transposed": lambda width: layer.ConvTranspose2d(width, 3, padding=1),
    "pool": lambda width: layer.AvgPool2d(3, 1, 1),
}


@dataclass(frozen=True)
class Cell:
    """`source` and `partner` count back through the earlier cells' outputs."""

    source: int
    partner: int
    convolution: str
    norm: str
    join: str
    activation: str
    dropout: float
    shares: bool
    frozen: bool


@dataclass(frozen=True)
class Plan:
    width: int
    cells: list
    returns: int
    adam: bool
    decay: bool
    accumulate: int
    clip_norm: float | None
    actions: list

    def optimizer(self):
        lr = opt.ExponentialDecay(0.02, 2, 0.5) if self.decay else 0.02
        common = {"weight_decay": 0.01, "accumulate": self.accumulate, "clip_norm": self.clip_norm}
        # Adam with a tiny epsilon turns the rounding error of a zero gradient into a full step.
        return opt.Adam(lr, epsilon=0.1, **common) if self.adam else opt.SGD(lr, 0.9, **common)

    def __call__(self, run):
        net = run.compile(Generated(self), self.optimizer(), SHAPE)
        for cell, block in zip(self.cells, net.blocks, strict=True):
            for p in block.get_params().values():
                p.stores_grad = not cell.frozen
        for action in [4, 4, *self.actions, "eval", 4, "eval"]:
            if action == "load":
                states = net.get_states()
                net.set_states({name: 0.9 * arrays(t)[""] + 0.01 for name, t in states.items()})
            elif action == "freeze":
                net.stem.W.stores_grad = not net.stem.W.stores_grad
            elif action == "eval":
                net.eval()
                run.see(net(run.batch(2, SHAPE)[0]))
            else:
                net.train()
                run.see(net(*run.batch(action, SHAPE)))


class Generated(model.Model):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan
        self.stem = layer.Conv2d(plan.width, 3, padding=1)
        self.blocks = []
        for cell in plan.cells:
            own = layer.Sequential(CONVOLUTIONS[cell.convolution](plan.width), NORMS[cell.norm]())
            self.blocks.append(self.blocks[-1] if cell.shares and self.blocks else own)
        self.merge = layer.Conv2d(plan.width, 1)
        self.pool, self.fc = layer.MaxPool2d(2), layer.Linear(CLASSES)

    def forward(self, x):
        made = [self.stem(x)]
        for cell, block in zip(self.plan.cells, self.blocks, strict=True):
            h, other = block(made[~cell.source % len(made)]), made[~cell.partner % len(made)]
            if cell.join == "sum":
                h = other + h
            elif cell.join == "in place":
                h += other
            elif cell.join == "self":
                h = h + h
            elif cell.join == "cat":
                h = self.merge(autograd.cat([h, other], 1))
            h = ACTIVATIONS[cell.activation](h)
            made.append(autograd.dropout(h, ratio=cell.dropout) if cell.dropout else h)
        features = autograd.tanh(autograd.flatten(self.pool(made[-1])))
        return self.fc(features), made[self.plan.returns % len(made)]

    def train_one_batch(self, x, y):
        out, inner = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, inner, loss


def one_of(*values):
    return st.sampled_from(values)


cells = st.builds(
    Cell,
    source=one_of(0, 0, 0, 1, 2),
    partner=st.integers(0, 2),
    convolution=one_of(*CONVOLUTIONS),
    norm=one_of("batch", *NORMS),
    join=one_of("sum", "none", "in place", "cat", "self"),
    activation=one_of("relu", *ACTIVATIONS),
    dropout=one_of(0, 0, 0.3),
    shares=one_of(False, False, False, True),
    frozen=one_of(False, False, False, True),
)
plans = st.builds(
    Plan,
    width=one_of(4, 16, 18),
    cells=st.lists(cells, min_size=2, max_size=5),
    returns=st.integers(0, 5),
    adam=st.booleans(),
    decay=st.booleans(),
    accumulate=one_of(1, 1, 2, 3),
    clip_norm=one_of(None, 0.5),
    actions=st.lists(one_of(4, 3, 1, "eval", "load", "freeze"), max_size=4),
)
