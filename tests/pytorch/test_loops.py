"""What a training loop does, done to a compiled module and to its twin in float64."""

import functools
import subprocess
import sys
import threading

import pytest

from kancil import profiler
from pytorch.harness import agrees, assert_close, compiled, error, noise, stayed, torch, widened

nn, F = torch.nn, torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(inplace=True),
        nn.Conv2d(8, 12, 3, stride=2),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(12, 5),
    )


def both(scenario, make=small, strict=True, tolerance=1e-4):
    """scenario(the callable, the module, a source of batches) returns tensors to compare."""
    net = make()
    twin, seen = widened(net), []
    for call, module, dtype in (
        (compiled(net, strict), net, torch.float32),
        (twin, twin, torch.float64),
    ):
        draws = torch.Generator().manual_seed(2)

        def batch(n=4, side=9, draws=draws, dtype=dtype):
            return torch.randn(n, 3, side, side, generator=draws).to(dtype)

        found = scenario(call, module, batch) or []
        seen.append([*found, *module.state_dict().values(), *(p.grad for p in module.parameters())])
    for i, pair in enumerate(zip(*seen, strict=True)):
        assert_close(*pair, tolerance, i)


def test_steps_of_an_optimizer_with_shapes_that_change():
    def scenario(call, net, batch):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for n, side in [(4, 9), (4, 9), (3, 9), (5, 12), (4, 9), (2, 7)]:
            optimizer.zero_grad()
            F.cross_entropy(call(batch(n, side)), torch.arange(n)).backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            return [call(batch()), call(batch(1, 20))]

    both(scenario)


def test_kancils_kernels_do_the_work():
    call = compiled(small())
    with profiler.profile() as profile:
        call(noise(4, 3, 9, 9)).sum().backward()
    names = "+".join(step.kernel for step in profile.steps).split("+")
    assert [names.count(f"conv{way}") for way in ("", "_backward_data", "_backward_weights")] == [
        2
    ] * 3


def test_two_forwards_before_a_backward_and_accumulation():
    def scenario(call, net, batch):
        first, second, third = call(batch()), call(batch()), call(batch())
        (first * second).sum().backward()
        third.square().sum().backward()

    both(scenario)


def test_a_retained_graph():
    def scenario(call, net, batch):
        y = call(batch())
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()

    both(scenario)


def test_frozen_parameters_and_the_gradient_of_an_input():
    def scenario(call, net, batch):
        call(batch()).sum().backward()
        net[0].requires_grad_(False), net[1].eval(), net.zero_grad()
        x = batch().requires_grad_()
        call(x).square().sum().backward()
        return [x.grad]

    both(scenario)


def test_tied_weights():
    def make():
        net = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))
        net[2].weight = net[0].weight
        return net

    both(lambda call, net, batch: call(batch()).square().sum().backward(), make)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.a, self.b = nn.Linear(9, 6), nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        h = self.body(x).tanh()
        return self.a(h), (self.b(h) * 0).sqrt()


def test_a_result_that_the_loss_leaves_out_gives_no_gradient():
    both(lambda call, net, batch: [call(batch())[0].sum().backward() for _ in range(2)], TwoHeads)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inference_sees_every_change_of_the_weights(mode, layout):
    def scenario(call, net, batch):
        net.eval().to(memory_format=layout)
        changes = [
            lambda: None,
            lambda: net[0].weight.data.mul_(2),
            lambda: net[1].running_var.numpy().fill(3),
            lambda: setattr(net[3].weight, "data", net[3].weight.data * -1),
            lambda: setattr(net[7], "bias", nn.Parameter(net[7].bias + 1)),
            lambda: net[7].weight.data[4, 11].add_(1),
        ]
        seen = []
        for change in changes:
            change()
            with mode():
                seen.append(call(batch()))
        return seen

    both(scenario)


def test_results_are_the_callers_own():
    call, x = compiled(lambda x: x.tanh()), noise(3, 4)
    first, second = call(x), call(x)
    second.mul_(0)
    first.sum().backward()
    assert_close(x.grad, 1 - x.detach().tanh() ** 2)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3),
        lambda x: x[:, :, 1:, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
)
def test_any_strides(form):
    def scenario(call, net, batch):
        x = batch().requires_grad_()
        call(form(x)).square().sum().backward()
        return [x.grad]

    both(scenario)


def test_results_have_pytorchs_strides():
    net, x = nn.Conv2d(3, 8, 3), noise(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    for function in (net, lambda x: net(x).permute(3, 0, 2, 1)):
        assert compiled(function)(x).stride() == function(x).stride()


def test_parts_without_gradients():
    def function(x):
        with torch.no_grad():
            scale = x.abs().mean()
        return x * scale + x.detach().exp() * x.data, scale

    agrees(function, noise(3, 4))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints(inside, reentrant):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Conv2d(3, 3, 1), small()[3:]
            self.rest[0] = nn.Conv2d(3, 12, 3)

        def forward(self, x):
            h = self.first(x)
            return checkpoint(self.rest, h, use_reentrant=reentrant) if inside else self.rest(h)

    def scenario(call, net, batch):
        x = batch().requires_grad_()
        (
            call(x) if inside else checkpoint(call, x, use_reentrant=reentrant)
        ).square().sum().backward()
        return [x.grad]

    both(scenario, Net)


def test_checkpoints_inside_a_graph_save_memory():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(16)]

    def kernels(wrap):
        call = compiled(lambda x: functools.reduce(lambda h, block: wrap(block, h), blocks, x))
        with profiler.profile() as profile:
            call(noise(2, 8, 64, 64)).sum().backward()
        return [step.kernel for step in profile.steps].count("conv")

    assert kernels(lambda block, h: block(h)) == 16
    assert kernels(lambda block, h: checkpoint(block, h, use_reentrant=False)) > 20


def test_dropout_follows_pytorchs_seed_and_keeps_its_mask_for_backward():
    call, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(200, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = call(x), checkpoint(call, x, use_reentrant=False)
    torch.manual_seed(1)
    assert torch.equal(call(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    for y in (first, first, second):
        assert torch.equal(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)


def test_hooks():
    def scenario(call, net, batch):
        seen = {}
        net[3].register_forward_hook(lambda module, xs, y: seen.update(features=y))
        net[4].register_forward_hook(lambda module, xs, y: y * 2)
        net[7].weight.register_hook(lambda gradient: gradient * 3)
        y = call(batch())
        seen["features"].register_hook(lambda gradient: seen.update(gradient=gradient) or -gradient)
        y.square().sum().backward()
        return [seen["features"], seen["gradient"]]

    both(scenario)


def test_backward_hooks():
    def scenario(call, net, batch):
        net[3].register_full_backward_hook(lambda module, dxs, dys: (dxs[0] * 5,))
        call(batch()).square().sum().backward()

    both(scenario, strict=False)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, dy):
        return -dy


@torch.compiler.allow_in_graph
def hidden_reverse(x):
    return Reverse.apply(x)


def hooked(x):
    y = x.exp()
    y.register_hook(lambda gradient: gradient * 2)
    return y


@pytest.mark.parametrize("middle", [lambda x: Reverse.apply(x), hidden_reverse, hooked])
def test_a_custom_backward_is_kept(middle):
    agrees(lambda x: middle(x.sin()).tanh() + x, noise(3, 4), strict=False)


def test_the_rest_runs_here_and_one_line_names_what_stayed(caplog):
    def function(x, w):
        h = Reverse.apply(x @ w)
        return (h.cumprod(0) @ w).double().exp().to(w.dtype) @ w

    call, x, w = compiled(function, strict=False), noise(3, 4), noise(4, 4)
    for _ in range(2):
        with profiler.profile() as profile:
            call(x, w)
        assert [step.kernel for step in profile.steps].count("matmul") == 3
    first, second = stayed(caplog)
    assert "autograd.Function" in first and "cumprod" in second and "float64" in second
    agrees(function, x, (w / 4).detach().requires_grad_(), strict=False)
    with pytest.raises(NotImplementedError, match=r"strict.*cumprod"):
        compiled(lambda x: x.cumprod(0))(x)


def test_integers_that_do_not_fit_stay_exact(caplog):
    def function(n):
        return n * n + 1

    call = compiled(function, strict=False)
    assert call(torch.tensor([3, -4])).tolist() == [10, 17] and not stayed(caplog)
    for n in (2**20, 2**31):
        assert call(torch.tensor([n, 1])).tolist() == [n * n + 1, 2]
        with pytest.raises(NotImplementedError, match="int32"):
            compiled(function)(torch.tensor([n, 1]))
    assert stayed(caplog)


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_raises_pytorchs_error(index):
    with pytest.raises(IndexError):
        compiled(nn.Embedding(5, 3))(torch.tensor([0, index]))


def test_a_second_derivative():
    def scenario(call, net, batch):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    both(scenario, strict=False, tolerance=1e-3)
    with pytest.raises(NotImplementedError, match="second derivative"):
        both(scenario)
    with pytest.raises(NotImplementedError, match="random draws"):
        both(scenario, lambda: nn.Sequential(small(), nn.Dropout()), strict=False)


def test_a_number_that_changes():
    call, x = compiled(lambda x, gain, n: x[:n] * gain), noise(5, 2)
    for gain, n in [(0.5, 2), (0.25, 3), (3.0, 4), (3.0, 2)]:
        assert_close(call(x, gain, n), x[:n] * gain)


def test_autocast():
    net, x = small(), noise(4, 3, 9, 9)
    twin = widened(net)
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(net)(x)
    assert y.dtype == torch.bfloat16
    y.float().square().sum().backward()
    (exact := twin(x.double())).square().sum().backward()
    assert error([y], [exact]) < 2e-2
    assert error(*([p.grad for p in module.parameters()] for module in (net, twin))) < 5e-2


def test_a_part_with_autocast_off_keeps_float32():
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return exact, x @ w

    x, w = noise(8, 32), noise(32, 8)
    with torch.autocast("cpu", torch.bfloat16):
        exact, rounded = compiled(function)(x, w)
    assert (exact.dtype, rounded.dtype) == (torch.float32, torch.bfloat16)
    assert_close(exact, x.double() @ w.double(), 1e-5)


@pytest.mark.parametrize(
    "make", [functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW]
)
def test_a_whole_step_with_its_backward_and_optimizer(make):
    def step(net, optimizer, x):
        optimizer.zero_grad()
        net(x).square().sum().backward()
        optimizer.step()

    net = nn.Linear(4, 3)
    twin, xs = widened(net), torch.randn(3, 2, 4)
    for call, module in ((compiled(step, strict=False), net), (step, twin)):
        optimizer = make(module.parameters(), 0.1)
        for x in xs:
            call(module, optimizer, x.to(module.weight.dtype))
    assert_close(net.weight, twin.weight)


def test_a_trace_that_ends_inside_autocast_leaves_no_stale_weights():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return Reverse.apply(x @ w) @ w

    call, x, w = compiled(function, strict=False), noise(4, 4), noise(4, 4)
    assert call(x, w).any()
    w.data.zero_()
    assert not call(x, w).any() and not function(x, w).any()


def test_threads_share_a_compiled_module():
    net, xs, found = small().eval(), [noise(2, 3, 9, 9) for _ in range(4)], {}
    call = compiled(net)

    @torch.no_grad()
    def serve(i):
        found[i] = [call(xs[i]) for _ in range(10)]

    serve(0)
    threads = [threading.Thread(target=serve, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert all(error([y], [net(xs[i])]) < 1e-5 for i in range(4) for y in found[i])


def test_a_memory_limit_and_bad_options():
    net, x = small(), noise(4, 3, 64, 64)
    with pytest.raises(MemoryError, match="memory_limit"):
        torch.compile(net, backend="kancil", options={"memory_limit": 1000})(x)
    torch._dynamo.reset()
    with pytest.raises(Exception, match=r"strict and memory_limit, not \['stirct'\]"):
        torch.compile(net, backend="kancil", options={"stirct": True})(x)


RANK = """
import sys, torch
from torch import distributed, nn
rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(300, 900), nn.Tanh(), nn.Linear(900, 900), nn.Linear(900, 3))
xs = torch.randn(2, 5, 300)
wanted = torch.autograd.grad(net(xs).square().mean(), list(net.parameters()))
shared = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)
call = torch.compile(shared, backend="kancil", options={"strict": True})
for _ in range(2):
    net.zero_grad()
    call(xs[rank]).square().mean().backward()
    torch.testing.assert_close([p.grad for p in net.parameters()], list(wanted))
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
distributed.destroy_process_group()
"""


def test_distributed_data_parallel_finds_the_backend_without_an_import(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        [rank.kill() for rank in ranks]


def test_importing_kancil_does_not_import_pytorch():
    code = "import sys, kancil; from kancil import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
