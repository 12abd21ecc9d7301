"""Attention that is written out becomes one kernel each way, and changes no result."""

import numpy as np
import pytest

import oracle
from graph.twins import agree, programs
from kancil import _debug, model, opt, tensor
from kancil import autograd as ag
from oracle.attention import attention as reference

N, HEADS, WIDTH = 2, 3, 16
TURN = (0, 1, 3, 2)


def constant(values, like):
    return tensor.from_numpy(values, like.device)


def weights(scores):
    return ag.softmax(scores, -1)


def raw(q, k):
    return q @ k.transpose(TURN)


def split_heads(m, before=False):
    """From one tensor of (N, tokens, 3 * heads * width), and back."""
    q, k, v = (x.reshape((N, -1, HEADS, WIDTH)) for x in ag.split(m.joined, 2, None, 3))
    q, k = q.transpose((0, 2, 1, 3)), k.transpose((0, 2, 3, 1))
    scores = (q * 0.3) @ k if before else q @ k * 0.3
    return (weights(scores) @ v.transpose((0, 2, 1, 3))).transpose((0, 2, 1, 3))


def three_axes(m):
    q, k, v = (x.reshape((N * HEADS, -1, WIDTH)) for x in (m.q, m.k, m.v))
    return weights(q @ k.transpose((0, 2, 1)) / 3) @ v


def folded_heads(m, mask, folded_mask=0.5):
    """The products see one batch axis, and `mask` sees two."""
    q, k, v = (x.reshape((N * HEADS, -1, WIDTH)) for x in (m.q, m.k, m.v))
    scores = (q * 0.3) @ k.transpose((0, 2, 1))
    masked = (scores.reshape((N, HEADS, *scores.shape[1:])) + mask).reshape(scores.shape)
    return ag.dropout(weights(masked * folded_mask), 0.25) @ v


def folded(x):
    return x.reshape((N * HEADS, *x.shape[2:]))


def twice(m):
    y = ag.dropout(weights(raw(m.q, m.k)), 0.2) @ m.v
    return ag.dropout(ag.dropout(weights(raw(ag.dropout(y), m.k)), 0.4) @ m.v)


FUSED = {
    "unscaled": lambda m: weights(raw(m.q, m.k)) @ m.v,
    "split_heads": split_heads,
    "three_axes": three_axes,
    "two_axes": lambda m: weights(m.flat(m.q) @ m.flat(m.k).transpose()) @ m.flat(m.v),
    "one_head": lambda m: weights(raw(m.q[0, 0], m.k[0, 0])) @ m.v[0, 0],
    "scaled_before": lambda m: weights((m.q * 0.5) @ (m.k.transpose(TURN) / 3)) @ m.v,
    "scaled_q_also_read": lambda m: weights(raw(q := m.q * 0.5, m.k)) @ m.v + q,
    "scaled_by_tensor": lambda m: weights(constant([0.4], m.q) * raw(m.q, m.k)) @ m.v,
    "self": lambda m: weights(raw(q := m.q * 0.5, q)) @ q,
    "shared_keys": lambda m: weights(raw(m.q, m.k[:, 0])) @ m.v[:, 0],
    "one_matrix_of_keys": lambda m: weights(raw(m.q, m.k[0, 0])) @ m.v[0, 0],
    "added_mask": lambda m: weights((m.keep - 1) * 1e9 + raw(m.q, m.k) / 3) @ m.v,
    "subtracted_mask": lambda m: weights(raw(m.q, m.k) - 1e4 * (1 - m.keep)) @ m.v,
    "where": lambda m: weights(ag.where(raw(m.q, m.k), constant(-np.inf, m.q), m.keep)) @ m.v,
    "filled_then_scaled": lambda m: (
        weights(ag.where(constant(-1e20, m.q), raw(m.q, m.k), m.keep == 0) / 3) @ m.v
    ),
    "learned_bias": lambda m: weights(raw(m.q, m.k) * 0.3 + m.bias + (m.keep - 1) * 1e9) @ m.v,
    "bias_for_each_key": lambda m: weights((raw(m.q, m.k) + m.bias[:, 0]) * 0.5) @ m.v,
    "two_products": lambda m: weights(raw(m.q, m.k) + raw(m.v, m.k)) @ m.v,
    "dropout": lambda m: ag.dropout(weights(raw(m.q, m.k) * 0.3 + m.bias), 0.25) @ m.v,
    "only_v_trains": lambda m: weights(raw(m.q.data, m.k.data)) @ m.v,
    "only_q_trains": lambda m: ag.dropout(weights(raw(m.q * 0.5, m.k.data))) @ m.v.data,
    "only_bias_trains": lambda m: weights(raw(m.q.data, m.k.data) * 0.5 + m.bias) @ m.v.data,
    "folded_heads": lambda m: folded_heads(m, m.bias, m.keep),
    "folded_heads_padded": lambda m: folded_heads(m, m.joined.data[:, :, 0].reshape((N, 1, 1, -1))),
    "folded_for_softmax": lambda m: weights(folded(raw(m.q, m.k[0, 0])) + m.bias[0]) @ folded(m.v),
    "folded_weights": lambda m: folded(ag.dropout(weights(raw(m.q, m.k) + m.bias))) @ folded(m.v),
    "function": lambda m: ag.attention(m.q, m.k, m.v, mask=m.bias, causal=True, dropout=0.2),
}
APART = {
    "weights_read": lambda m: (p := weights(raw(m.q, m.k))) @ m.v + ag.reduce_mean(p * p),
    "scores_read": lambda m: weights(s := raw(m.q, m.k)) @ m.v + ag.reduce_mean(s),
    "over_queries": lambda m: ag.softmax(raw(m.q, m.k), 2, flatten=False) @ m.v,
    "weights_masked": lambda m: (weights(raw(m.q, m.k)) * m.keep) @ m.v,
    "subtracted_from": lambda m: weights(m.bias - raw(m.q, m.k)) @ m.v,
    "masks_of_two_batches": lambda m: folded_heads(m, m.bias, folded(m.q.data)[:, :, :1]),
    "folded_and_shared_v": lambda m: weights(folded(raw(m.q, m.k))) @ folded(m.v)[:1],
    "rows_reshaped": lambda m: weights(raw(m.q, m.k).reshape((N, -1, 9))) @ m.v[0, 0],
    "v_has_more_heads": lambda m: weights(raw(m.q[:, 0], m.k[:, 0])) @ m.v,
}
APART_IN_TRAINING = {
    "learned_scale": lambda m: weights(raw(m.q, m.k) * m.bias[0, 0, 0]) @ m.v,
    "two_learned_biases": lambda m: weights(raw(m.q, m.k) + m.bias + m.bias[0]) @ m.v,
}


class Attending(model.Model):
    def __init__(self, function, run, tokens):
        super().__init__()
        self._function, shape = function, (N, HEADS, tokens, WIDTH)
        self.q, self.k, self.v = (run.normal(*shape) for _ in range(3))
        self.joined = run.normal(N, tokens, 3 * HEADS * WIDTH)
        self.bias = run.normal(HEADS, tokens, tokens)
        for parameter in self.q, self.k, self.v, self.joined, self.bias:
            parameter.stores_grad = True
        self.keep = constant(np.tri(tokens, k=1), self.q)

    def flat(self, x):
        return x.reshape((-1, WIDTH))

    def forward(self, gain):
        return self._function(self) * gain

    def train_one_batch(self, gain):
        y = self.forward(gain)
        self.optimizer(ag.reduce_sum(ag.sin(y)))
        return y


def kernels(function, tokens=9, **settings):
    """The names of a training step's kernels, and of inference's, which agree with eager mode."""

    def scenario(run):
        net, gain = Attending(function, run, tokens), constant([0.7], run.normal(1))
        net.set_optimizer(opt.SGD(0.05))
        net.compile([gain], use_graph=run.use_graph)
        run.models.append(net)
        run.see([net(gain), net(gain)])
        net.eval()
        run.see(net(gain))

    inference, training = programs(agree(scenario, **settings).models[0])
    return [[s.name for s in p.early.steps + p.main.steps] for p in (training, inference)]


@pytest.mark.parametrize("tokens", [9, 70], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_kernel_each_way(name, tokens):
    training, inference = kernels(FUSED[name], tokens, threads=3)
    assert training.count("attention") == training.count("attention_backward") == 1
    assert inference.count("attention") == 1
    assert "softmax" not in training + inference


@pytest.mark.parametrize("trains", [True, False])
def test_attentions_that_share_values_and_a_gradient_are_all_fused(trains):
    def both(m):
        v = m.v if trains else m.v.data
        return weights(raw(m.q, m.k)) @ v + ag.dropout(weights(raw(m.k, m.q))) @ v

    assert kernels(both)[0].count("attention_backward") == 2


@pytest.mark.parametrize(("tokens", "fused"), [(9, False), (550, True)])
def test_wide_heads_are_fused_once_their_scores_are_large(tokens, fused):
    def wide(m):
        return weights(raw(m.q[0, 0], m.k[0, 0])) @ ag.tile(m.v[0, 0] / 16, [1, 1, 1, 16])

    assert ("attention" in kernels(wide, tokens)[0]) == fused


def test_draws_keep_their_order():
    assert kernels(twice)[0].count("attention") == 2


@pytest.mark.parametrize("name", APART | APART_IN_TRAINING)
def test_what_the_kernel_cannot_give_stays_apart(name):
    training, inference = kernels((APART | APART_IN_TRAINING)[name])
    assert "attention" not in training
    assert ("attention" in inference) == (name not in APART)


def test_onednn_keeps_its_products():
    assert "attention" not in kernels(split_heads, kernels="onednn")[0]


def test_heads_are_split_and_scaled_without_a_pass_over_them():
    training, inference = kernels(split_heads)
    assert kernels(lambda m: split_heads(m, before=True)) == [training, inference]
    assert {"split", "transpose", "reorder", "binary"}.isdisjoint(training)


@pytest.mark.parametrize("name", ["split_heads", "filled_then_scaled", "dropout"])
def test_many_tiles_and_more_threads_than_heads(name):
    assert "attention_backward" in kernels(FUSED[name], 290, threads=16, tolerance=5e-5)[0]


def test_a_replay_checks_its_mask_even_if_the_result_is_unread():
    class Unread(model.Model):
        def forward(self, x, mask):
            ag.attention(x, x, x, mask=mask)
            return x * 2

    net, x = Unread(), tensor.ones((1, 1, 2, 4))
    net.compile([x, constant([0, -1e9], x)], is_train=False, use_graph=True)
    net(x, constant([0, -1e9], x))
    with pytest.raises(ValueError, match="only 0 and 1"):
        net(x, constant([1.0, 0.0], x))


def test_a_row_of_minus_infinity_is_nan_as_it_is_unfused():
    class Blind(model.Model):
        def forward(self, x, mask):
            return weights(raw(x, x) + mask) @ x

    net, x = Blind(), tensor.ones((1, 1, 2, 4))
    mask = constant([[0, 0], [-np.inf, -np.inf]], x)
    net.compile([x, mask], is_train=False, use_graph=True)
    assert np.array_equal(net(x, mask), [[[[1] * 4, [np.nan] * 4]]], equal_nan=True)
    assert "attention" in net.explain()


@pytest.mark.parametrize("reads_weights", [False, True])
def test_compile_stores_no_scores_unless_they_are_read(reads_weights):
    class Long(model.Model):
        def forward(self, x, keep):
            self.p = weights(ag.where(raw(x, x) / 3, constant(-np.inf, x), keep))
            self.y = ag.dropout(self.p) @ x
            return ag.reduce_max(self.p) if reads_weights else self.y

    rng = np.random.default_rng(0)
    x, keep = rng.standard_normal((1, 1, 1100, 4)), rng.random(1100) < 0.8
    net, inputs = Long(), [tensor.from_numpy(x), tensor.from_numpy(keep)]
    with _debug.trace() as steps:
        net.compile(inputs, use_graph=True)
    assert any(shape[-2:] == (1100, 1100) for s in steps for shape in s.shapes) == reads_weights
    expected = reference(x, x, x, scale=1 / 3, keep=keep).output
    oracle.assert_close(np.asarray(net.y), expected)
    oracle.assert_close(np.asarray(net.p @ inputs[0]), expected)
