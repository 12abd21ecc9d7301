"""One thread changes the layers that another is serving."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kancil import autograd, device, layer, model, opt, tensor

STEPS = 150


class Pair(model.Model):
    """Its two layers start equal, and each step moves them alike."""

    def forward(self, x):
        first = self.first(x)
        for _ in range(10):
            x = x + 0
        return first - self.second(x)

    def train_one_batch(self, x):
        self.optimizer(autograd.reduce_sum(self.first(x) + self.second(x), keepdims=0))


def by_steps(trainer, x):
    trainer(x)


def by_hand(trainer, x):
    trainer.train_one_batch(x)


def by_loading(trainer, x):
    trainer.set_states({name: t.data + 1 for name, t in trainer.get_states().items()})


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("serving", ["eager", "recorded", "forward"])
@pytest.mark.parametrize(
    ("change", "recorded"),
    [(by_steps, False), (by_steps, True), (by_hand, False), (by_loading, False)],
)
def test_a_call_sees_the_old_weights_or_the_new(change, recorded, serving):
    x = tensor.ones((2, 64), device.create_cpu_device(threads=1))
    trainer, server = Pair(), Pair()
    trainer.first = server.first = layer.Linear(64)
    trainer.second = server.second = layer.Linear(64)
    server.compile([x], False, serving == "recorded")
    trainer.set_optimizer(opt.SGD(0.5))
    trainer.compile([x], True, recorded)
    for p in trainer.get_params().values():
        p.set_value(0)
    serve = server.forward if serving == "forward" else server
    serving_has_begun = threading.Event()

    def train():
        assert serving_has_begun.wait(60)
        for _ in range(STEPS):
            change(trainer, x)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        while not training.done():
            serving_has_begun.set()
            assert not np.array(serve(x)).any()
    training.result()
    assert np.all(np.abs(trainer.first.W) == STEPS)
