"""The networks in PyTorch, with the attribute paths that they have in Kancil."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.networks import (
    CONVNEXT_STAGES,
    EFFICIENTNET_STAGES,
    NETWORKS,
    RESNET1D_WIDTHS,
    RESNET3D_GROUPS,
    RESNET3D_WIDTHS,
    UNET3D_WIDTHS,
    VGG_STAGES,
    VIT_DEPTH,
    VIT_HEADS,
    VIT_WIDTH,
)

_NORMS = nn.BatchNorm2d | nn.InstanceNorm2d | nn.InstanceNorm3d | nn.GroupNorm | nn.LayerNorm


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    return globals()[name](NETWORKS[name].outputs)


def loss(out: Tensor, target: Tensor) -> Tensor:
    return F.l1_loss(out, target) if target.is_floating_point() else F.cross_entropy(out, target)


def kancil_states(net: nn.Module) -> dict[str, NDArray[Any]]:
    """A copy of the parameters and running statistics, with Kancil's names and shapes."""
    states = {}
    for key, value in net.state_dict().items():
        path, leaf = key.rsplit(".", 1)
        module = net.get_submodule(path)
        if isinstance(module, _NORMS | _Gain):
            leaf = {"weight": "scale"}.get(leaf, leaf)
        else:
            leaf = {"weight": "W", "bias": "b"}[leaf]
        if leaf != "num_batches_tracked":
            array = (value.squeeze(2) if isinstance(module, _RowConv) else value).numpy()
            states[f"{path}.{leaf}"] = (array.T if isinstance(module, nn.Linear) else array).copy()
    return states


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _conv(width: int, out: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(width, out, kernel, stride, kernel // 2, groups=groups, bias=False)


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _conv_norm_relu(width: int, out: int) -> list[nn.Module]:
    return [_conv(width, out, 3), nn.BatchNorm2d(out), _relu()]


def _global_pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def lenet(classes: int) -> nn.Module:
    return _named(
        conv1=nn.Conv2d(1, 20, 5),
        pool1=nn.Sequential(_relu(), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(20, 50, 5),
        pool2=nn.Sequential(_relu(), nn.MaxPool2d(2), nn.Flatten()),
        fc1=nn.Linear(800, 500),
        relu=_relu(),
        fc2=nn.Linear(500, classes),
    )


class _ResNetBlock(nn.Module):
    """`convs` become conv1, conv2 and so on, each with its batch norm."""

    def __init__(self, convs: Sequence[nn.Conv2d], stride: int) -> None:
        super().__init__()
        self._pairs = [(conv, nn.BatchNorm2d(conv.out_channels)) for conv in convs]
        for number, (conv, norm) in enumerate(self._pairs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        width, out = convs[0].in_channels, convs[-1].out_channels
        self.downsample = nn.Sequential()
        if stride != 1 or width != out:
            self.downsample.extend([_conv(width, out, 1, stride), nn.BatchNorm2d(out)])

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv, norm in self._pairs[:-1]:
            y = norm(conv(y)).relu_()
        conv, norm = self._pairs[-1]
        return norm(conv(y)).add_(self.downsample(x)).relu_()


def _resnet(
    stem: nn.Conv2d,
    pool: nn.Module,
    convs: Callable[[int, int, int], list[nn.Conv2d]],
    depths: Sequence[int],
    classes: int,
) -> nn.Module:
    net = _named(conv1=stem, bn1=nn.BatchNorm2d(64), relu=_relu(), maxpool=pool)
    width = 64
    for stage, depth in enumerate(depths):
        blocks = nn.Sequential()
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            path = convs(width, 64 << stage, stride)
            blocks.append(_ResNetBlock(path, stride))
            width = path[-1].out_channels
        net.add_module(f"layer{stage + 1}", blocks)
    net.avgpool, net.fc = _global_pool(), nn.Linear(width, classes)
    return net


def resnet18(classes: int) -> nn.Module:
    """The form for small inputs."""

    def basic(width: int, inner: int, stride: int) -> list[nn.Conv2d]:
        return [_conv(width, inner, 3, stride), _conv(inner, inner, 3)]

    return _resnet(_conv(3, 64, 3), nn.Identity(), basic, (2, 2, 2, 2), classes)


def resnet50(classes: int) -> nn.Module:
    def bottleneck(width: int, inner: int, stride: int) -> list[nn.Conv2d]:
        return [_conv(width, inner, 1), _conv(inner, inner, 3, stride), _conv(inner, 4 * inner, 1)]

    return _resnet(_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), bottleneck, (3, 4, 6, 3), classes)


def _with_relu6(conv: nn.Conv2d) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU6(inplace=True))


class _InvertedResidual(nn.Module):
    def __init__(self, width: int, out: int, stride: int, expansion: int) -> None:
        super().__init__()
        inner = width * expansion
        self.conv = nn.Sequential(
            *([_with_relu6(_conv(width, inner, 1))] if expansion > 1 else []),
            _with_relu6(_conv(inner, inner, 3, stride, groups=inner)),
            _conv(inner, out, 1),
            nn.BatchNorm2d(out),
        )
        self._residual = stride == 1 and width == out

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).add_(x) if self._residual else self.conv(x)


def mobilenet_v2(classes: int) -> nn.Module:
    features = nn.Sequential(_with_relu6(_conv(3, 32, 3, 2)), _InvertedResidual(32, 16, 1, 1))
    width = 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for out, depth, stride in stages:
        features.append(_InvertedResidual(width, out, stride, 6))
        features.extend(_InvertedResidual(out, out, 1, 6) for _ in range(depth - 1))
        width = out
    features.append(_with_relu6(_conv(width, 1280, 1)))
    classifier = nn.Sequential(_global_pool(), nn.Linear(1280, classes))
    return _named(features=features, classifier=classifier)


class _UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()

        def twice(width: int, out: int) -> nn.Module:
            return nn.Sequential(*_conv_norm_relu(width, out), *_conv_norm_relu(out, out))

        self.down = nn.ModuleList(map(twice, (3, 32, 64, 128), (32, 64, 128, 256)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * out, out, 2, 2) for out in (128, 64, 32))
        self.merge = nn.ModuleList(twice(2 * out, out) for out in (128, 64, 32))
        self.head = nn.Conv2d(32, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def unet(classes: int) -> nn.Module:
    return _UNet(classes)


def vgg(classes: int) -> nn.Module:
    body, width = nn.Sequential(), 3
    for stage in VGG_STAGES:
        for out in stage:
            body.extend(_conv_norm_relu(width, out))
            width = out
        body.append(nn.MaxPool2d(2))
    return _named(body=body.extend([nn.Flatten(), nn.Linear(width, classes)]))


class _Joined(nn.Module):
    def __init__(self, join: Callable[[Tensor, Tensor], Tensor], *branch: nn.Module) -> None:
        super().__init__()
        self._join, self.branch = join, nn.Sequential(*branch)

    def forward(self, x: Tensor) -> Tensor:
        return self._join(x, self.branch(x))


def _concatenated(x: Tensor, new: Tensor) -> Tensor:
    return torch.cat([x, new], 1)


def image_to_image(channels: int) -> nn.Module:
    def normed(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
        return [conv, nn.InstanceNorm2d(conv.out_channels, affine=True), _relu()]

    body = nn.Sequential()
    for conv in (_conv(3, 32, 7), _conv(32, 64, 3, 2), _conv(64, 128, 3, 2)):
        body.extend(normed(conv))
    for _ in range(5):
        branch = normed(_conv(128, 128, 3)) + normed(_conv(128, 128, 3))
        body.append(_Joined(torch.add, *branch[:-1]))
    for out in (64, 32):
        body.extend(normed(nn.ConvTranspose2d(2 * out, out, 3, 2, 1, 1, bias=False)))
    return _named(body=body.extend([nn.Conv2d(32, channels, 7, padding=3), nn.Tanh()]))


def densenet(classes: int) -> nn.Module:
    def activated(width: int, last: nn.Module) -> list[nn.Module]:
        return [nn.BatchNorm2d(width), _relu(), last]

    width = 24
    body = nn.Sequential(_conv(3, width, 3))
    for block in range(3):
        if block > 0:
            body.extend([*activated(width, _conv(width, width // 2, 1)), nn.AvgPool2d(2)])
            width //= 2
        for _ in range(6):
            branch = activated(width, _conv(width, 48, 1)) + activated(48, _conv(48, 12, 3))
            body.append(_Joined(_concatenated, *branch))
            width += 12
    return _named(body=body.extend([*activated(width, _global_pool()), nn.Linear(width, classes)]))


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


def _mean(*axes: int, keep: bool = False) -> nn.Module:
    return _Function(lambda x: x.mean(axes, keep))


def _permute(*order: int) -> nn.Module:
    return _Function(lambda x: x.permute(order))


def efficientnet(classes: int) -> nn.Module:
    def normed(conv: nn.Conv2d) -> list[nn.Module]:
        return [conv, nn.BatchNorm2d(conv.out_channels), nn.SiLU()]

    width = 32
    body = nn.Sequential(*normed(_conv(3, width, 3, 2)))
    for expansion, out, depth, stride, kernel in EFFICIENTNET_STAGES:
        for index in range(depth):
            inner = width * expansion
            squeeze = [_mean(2, 3, keep=True), nn.Conv2d(inner, width // 4, 1)]
            excite = [nn.SiLU(), nn.Conv2d(width // 4, inner, 1), nn.Sigmoid()]
            block = [
                *(normed(_conv(width, inner, 1)) if expansion > 1 else []),
                *normed(_conv(inner, inner, kernel, 1 if index else stride, inner)),
                _Joined(torch.mul, *squeeze, *excite),
                *normed(_conv(inner, out, 1))[:-1],
            ]
            body.extend([_Joined(torch.add, *block)] if index else block)
            width = out
    body.extend([*normed(_conv(width, 1280, 1)), _mean(2, 3), nn.Linear(1280, classes)])
    return _named(body=body)


class _Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def _mlp(width: int) -> list[nn.Module]:
    hidden = [nn.Linear(width, 4 * width), nn.GELU()]
    return [nn.LayerNorm(width), *hidden, nn.Linear(4 * width, width)]


def convnext(classes: int) -> nn.Module:
    def channels_last(*modules: nn.Module) -> list[nn.Module]:
        return [_permute(0, 2, 3, 1), *modules, _permute(0, 3, 1, 2)]

    body = nn.Sequential()
    for width, depth in CONVNEXT_STAGES:
        if body:
            before = width // 2
            body.extend([*channels_last(nn.LayerNorm(before)), nn.Conv2d(before, width, 2, 2)])
        else:
            body.extend([nn.Conv2d(3, width, 4, 4), *channels_last(nn.LayerNorm(width))])
        for _ in range(depth):
            depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
            body.append(_Joined(torch.add, depthwise, *channels_last(*_mlp(width), _Gain(width))))
    return _named(body=body.extend([_mean(2, 3), nn.Linear(width, classes)]))


def _attend(x: Tensor) -> Tensor:
    count, tokens, _ = x.shape
    parts = (part.reshape(count, tokens, VIT_HEADS, -1).transpose(1, 2) for part in x.chunk(3, -1))
    return F.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(count, tokens, VIT_WIDTH)


def vit(classes: int) -> nn.Module:
    width = VIT_WIDTH
    body = nn.Sequential(nn.Conv2d(3, width, 16, 16), nn.Flatten(2), _permute(0, 2, 1))
    for _ in range(VIT_DEPTH):
        attention = [nn.Linear(width, 3 * width), _Function(_attend), nn.Linear(width, width)]
        for branch in ([nn.LayerNorm(width), *attention], _mlp(width)):
            body.append(_Joined(torch.add, *branch))
    return _named(body=body.extend([nn.LayerNorm(width), _mean(1), nn.Linear(width, classes)]))


def unet3d(classes: int) -> nn.Module:
    def once(width: int, out: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv3d(width, out, 3, stride, 1)
        return [conv, nn.InstanceNorm3d(out, affine=True), nn.LeakyReLU(inplace=True)]

    def level(width: int, widths: Sequence[int], stride: int) -> list[nn.Module]:
        out, *deeper = widths
        modules = once(width, out, stride) + once(out, out)
        if deeper:
            branch = [*level(out, deeper, 2), nn.ConvTranspose3d(deeper[0], out, 2, 2)]
            modules += [_Joined(_concatenated, *branch), *once(2 * out, out), *once(out, out)]
        return modules

    head = nn.Conv3d(UNET3D_WIDTHS[0], classes, 1)
    return _named(body=nn.Sequential(*level(1, UNET3D_WIDTHS, 1), head))


class _Projected(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x))


def _residual_stages(
    normed: Callable[[int, int, int, int], list[nn.Module]],
    widths: Sequence[int],
    kernels: tuple[int, int],
) -> list[nn.Module]:
    modules: list[nn.Module] = []
    width = widths[0]
    for stage, out in enumerate(widths):
        for stride in (2 if stage else 1, 1):
            branch = [*normed(width, out, kernels[0], stride), _relu()]
            branch += normed(out, out, kernels[1], 1)
            if stride == 1:
                modules += [_Joined(lambda x, y: y.add_(x), *branch), _relu()]
            else:
                modules += [_Projected(branch, normed(width, out, 1, stride)), _relu()]
            width = out
    return modules


def resnet3d(classes: int) -> nn.Module:
    def normed(width: int, out: int, kernel: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv3d(width, out, kernel, stride, kernel // 2, bias=False)
        return [conv, nn.GroupNorm(RESNET3D_GROUPS, out)]

    body = nn.Sequential(*normed(1, RESNET3D_WIDTHS[0], 3, 1), _relu())
    body.extend(_residual_stages(normed, RESNET3D_WIDTHS, (3, 3)))
    return _named(body=body.extend([_mean(2, 3, 4), nn.Linear(RESNET3D_WIDTHS[-1], classes)]))


class _RowConv(nn.Conv2d):
    """PyTorch has no 1-D channels-last, so a sequence becomes an image of one row."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.unsqueeze(2) if x.ndim == 3 else x)


def resnet1d(classes: int) -> nn.Module:
    def normed(width: int, out: int, kernel: int, stride: int) -> list[nn.Module]:
        conv = _RowConv(width, out, (1, kernel), (1, stride), (0, kernel // 2), bias=False)
        return [conv, nn.BatchNorm2d(out)]

    leads = NETWORKS["resnet1d"].shape[1]
    body = nn.Sequential(*normed(leads, RESNET1D_WIDTHS[0], 7, 2), _relu())
    body.extend(_residual_stages(normed, RESNET1D_WIDTHS, (7, 5)))
    return _named(body=body.extend([_global_pool(), nn.Linear(RESNET1D_WIDTHS[-1], classes)]))
