"""Single layers, at shapes from real networks.

A step is a forward and a backward pass. Then any weight matrix or kernel takes a plain gradient
step, as it would in training: otherwise a runtime could keep its packed weights and skip work.
Layers that are a `whole_step` decide that for themselves.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

# Small enough that the weights stay much as they began.
NUDGE = 1e-8


@dataclass(frozen=True)
class Layer:
    """One workload.

    The function named `op`, in `ours.ops` and in `peers.ops`, takes the parameters and `options`
    and returns a function of the inputs and the target. Activations and their gradients arrive in
    the layout that the runtime uses mid-network, unless a flag says otherwise.
    """

    op: str
    inputs: tuple[Shape, ...]
    parameters: tuple[Shape, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    # The input is the network's own: it has no gradient, and reaches Kancil row-major.
    first: bool = False
    # The input, or the output, has no channel axis, so it is row-major on both sides.
    plain_input: bool = False
    plain_output: bool = False
    # What a loss compares with: "classes" or "values".
    target: str | None = None
    # The op's function does the backward pass itself, and returns everything that it computed.
    whole_step: bool = False
    # The range of the inputs, for a function that does not take all numbers.
    values: tuple[float, float] | None = None

    def input_arrays(self, small: bool) -> list[NDArray[np.float32]]:
        """`small` cuts the batch, for tests."""
        shapes = [(max(2, n // 32) if small else n, *rest) for n, *rest in self.inputs]
        if self.values is None:
            return noise(shapes, seed=0)
        rng = np.random.default_rng(0)
        return [rng.uniform(*self.values, shape).astype(np.float32) for shape in shapes]

    def parameter_arrays(self) -> list[NDArray[np.float32]]:
        arrays = noise(self.parameters, seed=1)
        return [array / math.sqrt(math.prod(array.shape[1:])) for array in arrays]

    def target_arrays(self, input_shape: Shape) -> list[NDArray[Any]]:
        rng = np.random.default_rng(2)
        count, classes, *size = input_shape
        if self.target == "classes":
            return [rng.integers(classes, size=(count, *size))]
        return [rng.random(input_shape, dtype=np.float32)] if self.target else []


def noise(shapes: Iterable[Shape], seed: int) -> list[NDArray[np.float32]]:
    """Uniform values of mean 0 and variance about 1, which are much quicker to draw than normal."""
    rng = np.random.default_rng(seed)
    return [np.asarray((rng.random(shape, dtype=np.float32) - 0.5) * 3.5) for shape in shapes]


def conv(
    x: Shape, out: int, kernel: int, *, bias: bool = False, first: bool = False, **options: Any
) -> Layer:
    W = (out, x[1] // options.get("group", 1), *[kernel] * (len(x) - 2))
    return Layer("conv", (x,), (W, (out,)) if bias else (W,), options, first=first)


def _depthwise(x: Shape, kernel: int, dilation: int = 1, **options: Any) -> Layer:
    padding = dilation * (kernel // 2)
    return conv(x, x[1], kernel, group=x[1], padding=padding, dilation=dilation, **options)


def _transposed(x: Shape, out: int, kernel: int, **options: Any) -> Layer:
    W = (x[1], out, *[kernel] * (len(x) - 2))
    return Layer("conv_transpose", (x,), (W, (out,)), {"stride": 2, **options})


def _block(op: str, x: Shape, W: Shape, *vectors: Shape, **options: Any) -> Layer:
    return Layer(op, (x,), (W, *vectors), options)


def _norm(op: str, x: Shape, *, inputs: int = 1, whole_step: bool = False, **options: Any) -> Layer:
    return Layer(op, (x,) * inputs, (x[1:2], x[1:2]), options, whole_step=whole_step)


def _unary(op: str, x: Shape, **options: Any) -> Layer:
    return Layer(op, (x,), options=options)


def _optimized(op: str, x: Shape, **options: Any) -> Layer:
    """A 3x3 convolution with a squared error, and the optimizer's step."""
    return Layer(op, (x,), ((x[1], x[1], 3, 3),), options, target="values", whole_step=True)


_STAGE1, _STAGE2, _STAGE3 = (16, 64, 56, 56), (16, 128, 28, 28), (16, 256, 14, 14)
_VOLUME, _SPEECH = (2, 32, 32, 32, 32), (16, 256, 400)
_WINDOW = {"kernel": 3, "padding": 1}
_POINTWISE = {
    (-3, 3): "sin cos tan atan sinh cosh asinh exp erf abs sign floor ceil rounde negative "
    "softplus softsign logsigmoid selu hardsigmoid",
    (-0.99, 0.99): "asin acos atanh",
    (1.01, 9): "acosh log sqrt reciprocal",
}

LAYERS = {
    # ResNet, ResNeXt, DeepLab, Inception, ViT, EfficientNet, wav2vec and 3-D U-Net.
    "conv_3x3": conv(_STAGE2, 128, 3, padding=1),
    "conv_1x1": conv(_STAGE1, 256, 1),
    "conv_strided": conv(_STAGE1, 128, 3, stride=2, padding=1),
    "conv_first": conv((16, 3, 224, 224), 64, 7, stride=2, padding=3, first=True),
    "conv_patches": conv((8, 3, 224, 224), 384, 16, stride=16, bias=True, first=True),
    "conv_grouped": conv((16, 256, 28, 28), 256, 3, padding=1, group=32),
    "conv_dilated": conv((4, 256, 33, 33), 256, 3, padding=2, dilation=2),
    "conv_strided_dilated": conv(_STAGE2, 128, 3, stride=2, padding=2, dilation=2),
    "conv_same": conv(_STAGE1, 128, 3, stride=2, padding="same_upper"),
    "conv_asymmetric": conv((16, 128, 32, 32), 128, 2, padding=((1, 0), (1, 0))),
    "conv_1d": conv(_SPEECH, 256, 3, padding=1, bias=True),
    "conv_3d": conv(_VOLUME, 32, 3, padding=1),
    # MobileNet, EfficientNet, ConvNeXt, Conformer and DeepLabV3+.
    "depthwise_3x3": _depthwise((16, 144, 56, 56), 3),
    "depthwise_strided": _depthwise((16, 144, 56, 56), 3, stride=2),
    "depthwise_5x5": _depthwise((16, 240, 28, 28), 5),
    "depthwise_7x7": _depthwise((16, 192, 28, 28), 7, bias=True),
    "depthwise_1d": _depthwise(_SPEECH, 31),
    "depthwise_dilated": _depthwise((8, 576, 33, 33), 3, dilation=2),
    # DCGAN, U-Net, CycleGAN and HiFi-GAN.
    "transposed_4x4": _transposed((64, 256, 8, 8), 128, 4, padding=1),
    "transposed_2x2": _transposed((8, 128, 32, 32), 64, 2),
    "transposed_output_padding": _transposed((4, 128, 64, 64), 64, 3, padding=1, output_padding=1),
    "transposed_1d": _transposed((8, 128, 1024), 64, 4, padding=1),
    # Darknet's blocks, a feature pyramid's shared head, and Caffe's lowering.
    "conv_bias_leaky": _block("conv_bias_leaky", _STAGE1, (64, 64, 3, 3), (64,)),
    "conv_norm_mish": _block("conv_norm_mish", _STAGE2, (128, 128, 3, 3), (128,), (128,)),
    "transposed_norm_relu": _block(
        "transposed_norm_relu", (64, 128, 16, 16), (128, 64, 4, 4), (64,), (64,)
    ),
    "tied": Layer("tied", ((4, 128, 40, 40), (4, 128, 20, 20)), ((128, 128, 3, 3), (128,))),
    "im2col": Layer("im2col", ((8, 64, 28, 28),), options=_WINDOW, plain_output=True),
    "col2im": Layer(
        "col2im", ((8, 576, 784),), options={"size": (28, 28), **_WINDOW}, plain_input=True
    ),
    # The explicit API. The second input is dy.
    "handles_conv_accumulate": Layer(
        "handles_conv", (_STAGE3, _STAGE3), ((256, 256, 3, 3),), whole_step=True
    ),
    "handles_norm_variance": _norm("handles_norm", _STAGE1, inputs=2, whole_step=True),
    "handles_norm_invstd": _norm("handles_norm_invstd", _STAGE1, inputs=2, whole_step=True),
    # Normalization.
    "batch_norm": _norm("batch_norm", _STAGE1),
    "batch_norm_dense": _norm("batch_norm", (512, 2048)),
    "batch_norm_1d": _norm("batch_norm", _SPEECH),
    "batch_norm_3d": _norm("batch_norm", _VOLUME),
    "batch_norm_frozen": _norm("batch_norm", _STAGE1, frozen=True),
    "batch_norm_add_relu": _norm("batch_norm_add_relu", (16, 256, 56, 56), inputs=2),
    "instance_norm": _norm("instance_norm", (4, 128, 64, 64)),
    "instance_norm_bare": _unary("instance_norm", (4, 64, 128, 128)),
    # Instance norm again, in the spelling that PyTorch runs fastest.
    "instance_norm_as_groups": _norm("group_norm", (4, 128, 64, 64), groups=128),
    "group_norm": _norm("group_norm", (8, 256, 32, 32), groups=32),
    "layer_norm": Layer(
        "layer_norm", ((16, 197, 768),), ((768,), (768,)), plain_input=True, plain_output=True
    ),
    # Pooling and resizing.
    "max_pool": _unary("max_pool", (16, 64, 112, 112), stride=2, **_WINDOW),
    "max_pool_ceil": _unary("max_pool", (16, 192, 56, 56), kernel=3, stride=2, ceil_mode=True),
    "max_pool_1d": _unary("max_pool", _SPEECH, kernel=2),
    "max_pool_3d": _unary("max_pool", _VOLUME, kernel=2),
    "avg_pool_ceil": _unary("avg_pool", (16, 256, 35, 35), kernel=2, ceil_mode=True),
    "upsample_nearest": _unary("upsample", _STAGE2, mode="nearest"),
    "upsample_linear": _unary("upsample", _STAGE2, mode="linear"),
    # Moving data: U-Net's skip, ShuffleNet's shuffle, a dense head and attention's heads.
    "cat": Layer("cat", ((8, 64, 64, 64),) * 2),
    "reshape_shuffle": _unary("shuffle", (16, 240, 28, 28), groups=3),
    "flatten_linear": Layer("flatten_linear", ((64, 512, 7, 7),), ((25088, 10),)),
    "transpose": Layer("swap_heads", ((16, 197, 12, 64),), plain_input=True, plain_output=True),
    **{
        f"activation_{name}": _unary("activation", _STAGE1, name=name)
        for name in (
            *("relu", "relu6", "leaky", "logistic", "tanh"),
            *("elu", "swish", "hardswish", "mish", "gelu"),
        )
    },
    **{
        f"pointwise_{name}": Layer("pointwise", (_STAGE2,), options={"name": name}, values=values)
        for values, names in _POINTWISE.items()
        for name in names.split()
    },
    **{
        f"power_{exponent}": Layer(
            "power", (_STAGE2,), options={"exponent": exponent}, values=(0.1, 3)
        )
        for exponent in (2, 3, 0.5, -1, 1.7, 5)
    },
    **{
        f"binary_{name}": Layer("binary", (_STAGE2,) * 2, options={"name": name}, values=(0.1, 3))
        for name in ("add", "sub", "mul", "truediv", "pow", "mod")
    },
    **{
        f"pad_{mode}": _unary("pad", _STAGE1, mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "loss_cross_entropy": Layer("cross_entropy", ((256, 1000),), target="classes"),
    "loss_segmentation": Layer(
        "cross_entropy", ((4, 21, 128, 128),), options={"label_smoothing": 0.1}, target="classes"
    ),
    "loss_bce": Layer("bce_with_logits", ((8, 80, 64, 64),), target="values"),
    "loss_l1": Layer("l1_loss", ((8, 3, 256, 256),), target="values"),
    # Large weights on small maps, so that the optimizer is a fair share of the step.
    "optimizer_adam": _optimized("adam", (4, 512, 7, 7), lr=1e-3),
    "optimizer_clip_norm": _optimized("sgd", (4, 512, 7, 7), lr=0.5, clip_norm=0.1),
    "optimizer_accumulate": _optimized("sgd", (4, 256, 14, 14), lr=0.5, accumulate=4),
}
