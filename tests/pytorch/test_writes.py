"""Writes in place, and results that share memory, against eager PyTorch."""

import pytest

from pytorch.harness import agrees, assert_close, compiled, noise, stayed, torch, widened

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def part(x):
    y = x * 2
    y[:, :2].sigmoid_()
    return y


def stale_view(x):
    y = x + 1
    rows = y.t()[1:]
    y.mul_(x)
    y.view(-1)[::5] = 7.0
    return rows.sin()


def pieces(x):
    y = x.clone()
    a, b = y[:, :2], y[:, 2:]
    a += b.exp()
    b[1] = a[0]
    y.unsqueeze_(0)
    return y * a.sum()


def overwritten(x):
    y = x.new_zeros(2, *x.shape)
    y[0], y[1, :, 1:] = x, x[:, :-1].tanh()
    return y.permute(2, 0, 1)


@pytest.mark.parametrize("function", [part, stale_view, pieces, overwritten])
@pytest.mark.parametrize("turned", [False, True])
def test_writes_through_views(function, turned):
    x = (
        noise(4, 6).detach().t().requires_grad_()
        if turned and function != stale_view
        else noise(6, 4)
    )
    agrees(function, x)


def test_writes_to_inputs_and_results_that_share_memory():
    def function(x, count):
        x[1:].relu_()
        count += 1
        y = x * count
        return x.t(), y, y[0]

    def scenario(call, dtype):
        leaf, count = torch.linspace(-2, 2, 12, dtype=dtype).requires_grad_(), torch.tensor(2)
        x = leaf.view(4, 3) * 1
        turned, y, row = call(x, count)
        with torch.no_grad():
            assert turned.data_ptr() == x.data_ptr() and row.data_ptr() == y.data_ptr()
        (x.sum() + turned.square().sum() + y.sum() + row.exp().sum()).backward()
        return x, count, leaf.grad

    for pair in zip(
        scenario(compiled(function), torch.float32), scenario(function, torch.float64), strict=True
    ):
        assert_close(*pair)


def test_a_write_to_an_input_that_another_overlaps(caplog):
    def function(a, b):
        a.add_(1)
        return b * 2

    call, x = compiled(function, strict=False), torch.zeros(4)
    assert call(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0] and not stayed(caplog)
    assert call(x[:3], x[1:]).tolist() == [2, 2, 0]


def test_writes_that_autograd_does_not_see():
    def function(x):
        y = x * 2
        y.data.clamp_(-1, 1)
        with torch.no_grad():
            y[0] += 1
        return y * x

    agrees(function, noise(3, 4), strict=False)


@pytest.mark.parametrize("around", ["checkpoint", "save_on_cpu"])
def test_an_input_that_is_written_after_a_call_under_hooks(around):
    def gradient(call, x):
        def block(x):
            h = x * 2
            h += call(h)
            return h.sin()

        with torch.autograd.graph.save_on_cpu():
            y = checkpoint(block, x, use_reentrant=False) if around == "checkpoint" else block(x)
        return torch.autograd.grad(y.sum(), x)[0]

    x = noise(5)
    assert_close(gradient(compiled(lambda h: h.tanh()), x), gradient(torch.tanh, widened(x)))


def test_a_write_with_gradients_inside_no_grad():
    def function(x):
        with torch.enable_grad():
            return x.mul_(2).sin()

    x = (leaf := noise(3)) * 1
    with torch.no_grad():
        y = compiled(function)(x)
    y.sum().backward()
    assert_close(leaf.grad, 2 * (2 * leaf.detach()).cos())


def test_results_that_are_views_get_the_gradients_of_their_readers():
    def function(x):
        h = (x * 2).tanh_()
        flat, turned = h.flatten(), x.t()
        return h, flat, turned, flat.exp().sum() + turned.sin().sum()

    def scenario(call, x):
        h, flat, turned, loss = call(x)
        assert (flat.data_ptr(), turned.data_ptr()) == (h.data_ptr(), x.data_ptr())
        flat.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(loss + flat.sum(), [h, turned, x])

    x = noise(2, 3)
    for pair in zip(scenario(compiled(function), x), scenario(function, widened(x)), strict=True):
        assert_close(*pair)


def test_a_tensor_at_a_static_address_is_no_constant():
    gain, total = torch.ones(3), torch.ones(3)
    torch._dynamo.mark_static_address(gain, guard=True)
    torch._dynamo.mark_static_address(total, guard=True)
    call = compiled(lambda x: total.mul_(2) + x * gain)
    assert call(torch.ones(3)).tolist() == [3] * 3
    gain.fill_(5)
    assert call(torch.ones(3)).tolist() == [9] * 3
