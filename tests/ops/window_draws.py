"""Hypothesis strategies for the calls of ops with a sliding window."""

import math

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from oracle.elementwise import ACTIVATIONS
from oracle.windows import Windows, extents

from .calls import Call, Input
from .draws import BATCHES, CHANNELS, LENGTHS, SPATIAL_RANKS, maps, maybe, pick, shrunk, up_to

#: The most elements that the oracle's matrix of windows should have.
_COLUMN_LIMIT = 200_000
_KERNELS = {
    1: st.sampled_from([1, 2, 3, 3, 4, 5, 7, 9, 15, 31]),
    2: st.sampled_from([1, 1, 2, 3, 3, 3, 4, 5, 7, 16]),
    3: st.integers(1, 4),
    4: st.integers(1, 3),
}
_STRIDES = st.sampled_from([1, 1, 1, 2, 2, 3, 4])
_DILATIONS = st.sampled_from([1, 1, 1, 1, 2, 3])
_MANY_CHANNELS = st.sampled_from([16, 17, 24, 32, 33, 48, 64, 96, 128]) | st.integers(16, 130)
_SAME = ("same_upper", "same_lower")

ACTIVATION_NAMES = st.builds(
    lambda name, spell: spell(name),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([str.lower, str.upper, str.title]),
)


def _per_axis(draw, values, rank):
    if draw(st.booleans()):
        return (draw(values),) * rank
    return tuple(draw(values) for _ in range(rank))


def _spelled(draw, values):
    """One of the ways to write a value for each axis."""
    return values[0] if len(set(values)) == 1 and draw(st.booleans()) else tuple(values)


def _padding(draw, usual, most, same=True):
    """A padding argument, and the least that it adds to each axis."""
    form = pick(draw, "none", "usual", "usual", "symmetric", "pairs", "pairs", *_SAME * same)
    if form in _SAME:
        return form, [math.inf] * len(most)
    if form == "pairs":
        pairs = tuple((draw(st.integers(0, n)), draw(st.integers(0, n))) for n in most)
        return pairs, [sum(pair) for pair in pairs]
    if form == "symmetric":
        usual = [draw(st.integers(0, n)) for n in most]
    pads = [0] * len(most) if form == "none" else usual
    return _spelled(draw, pads), [2 * pad for pad in pads]


def _geometry(draw, kernel, stride, dilation, channels, most_padding=None):
    """An input shape on which the window fits, and the options that describe the window."""
    spans = extents(kernel, dilation)
    most = most_padding or spans
    usual = [min(span // 2, n) for span, n in zip(spans, most, strict=True)]
    padding, added = _padding(draw, usual, most)
    lengths = [draw(BATCHES)] + [draw(LENGTHS) for _ in kernel]
    batch, *spatial = shrunk(lengths, _COLUMN_LIMIT // (channels * math.prod(kernel)))
    for axis, (span, pad) in enumerate(zip(spans, added, strict=True)):
        if spatial[axis] + pad < span:
            spatial[axis] = span - pad + spatial[axis] % 3
    options = {"stride": _spelled(draw, stride), "dilation": _spelled(draw, dilation)}
    return (batch, channels, *spatial), {"padding": padding, **options}


def _window(draw, rank):
    return [_per_axis(draw, values, rank) for values in (_KERNELS[rank], _STRIDES, _DILATIONS)]


def _grouping(draw, kernel):
    """The number of groups, and the input and output channels of one."""
    kind = pick(draw, "dense", "dense", "dense", "grouped", "depthwise", "multiplier")
    if kind == "dense":
        return 1, *shrunk((draw(CHANNELS), draw(CHANNELS)), 200_000 // math.prod(kernel))
    if kind == "grouped":
        widths = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 17])
        return pick(draw, 2, 3, 4, 8), draw(widths), draw(widths)
    return (draw(CHANNELS), 1, 1) if kind == "depthwise" else (draw(LENGTHS), 1, pick(draw, 2, 3))


def _convolution(draw, shape, weight_shape, outputs, options):
    fan_in = math.prod(weight_shape) // outputs
    W = Input(weight_shape, ("normal", 0.0, round(2 / math.sqrt(fan_in), 3)))
    return Call((Input(shape, ("normal", 0.2, 1.0)), W, maybe(draw, Input((outputs,)))), options)


def _conv(draw, window, group, inputs, outputs):
    kernel = window[0]
    shape, options = _geometry(draw, *window, group * inputs)
    weight_shape = (group * outputs, inputs, *kernel)
    return _convolution(draw, shape, weight_shape, group * outputs, {**options, "group": group})


@st.composite
def conv(draw, ranks=SPATIAL_RANKS):
    window = _window(draw, draw(ranks))
    return _conv(draw, window, *_grouping(draw, window[0]))


@st.composite
def conv_3x3(draw):
    return _conv(draw, [(3, 3), (1, 1), (1, 1)], 1, draw(_MANY_CHANNELS), draw(_MANY_CHANNELS))


@st.composite
def conv_1x1(draw):
    window = [(1, 1), _per_axis(draw, st.integers(1, 2), 2), (1, 1)]
    return _conv(draw, window, 1, draw(CHANNELS), draw(CHANNELS))


@st.composite
def conv_depthwise(draw):
    kernel, stride = pick(draw, 3, 5, 7), pick(draw, 1, 2)
    return _conv(draw, [(kernel,) * 2, (stride,) * 2, (1, 1)], draw(CHANNELS), 1, 1)


@st.composite
def conv_overhanging(draw):
    """Filters and padding up to and past the map's size."""
    rank = draw(SPATIAL_RANKS)
    side, most = {1: (40, 80), 2: (20, 41), 3: (6, 9)}[rank]
    spatial = _per_axis(draw, st.integers(1, side), rank)
    kernel = [pick(draw, 1, 3, 5, n, 2 * n - 1, draw(st.integers(1, most))) for n in spatial]
    stride, dilation = _per_axis(draw, _STRIDES, rank), _per_axis(draw, _DILATIONS, rank)
    padding, positions = [], 1
    for n, span, s in zip(spatial, extents(kernel, dilation), stride, strict=True):
        pads = st.sampled_from([span // 2, span // 2, n - 1, n, span - 1, span + 1, 0])
        before, after = _per_axis(draw, pads, 2)
        padding.append((before, max(after, span - n - before)))
        positions *= (n + sum(padding[-1]) - span) // s + 1
    cells = math.prod(kernel) * positions
    assume(cells <= _COLUMN_LIMIT)
    group, inputs, outputs = _grouping(draw, kernel)
    batch, group, inputs = shrunk((pick(draw, 1, 2, 3), group, inputs), _COLUMN_LIMIT // cells)
    options = {"padding": tuple(padding), "stride": stride, "dilation": dilation, "group": group}
    shape, weight_shape = (batch, group * inputs, *spatial), (group * outputs, inputs, *kernel)
    return _convolution(draw, shape, weight_shape, group * outputs, options)


def _allowed_window(draw, rank):
    kind = pick(draw, "sliding", "sliding", "sliding", "dilated", "patches", "pointwise")
    ones = (1,) * rank
    if kind == "pointwise":
        return ones, _per_axis(draw, st.integers(1, 2), rank), ones
    if kind == "patches":
        kernel = shrunk(_per_axis(draw, st.integers(2, 4) | st.integers(2, 32), rank), 1024)
        return kernel, kernel, ones
    taps = st.integers(1, 5) | st.integers(1, {1: 31, 2: 11, 3: 7}[rank])
    kernel = _per_axis(draw, taps, rank)
    if kind == "dilated":
        dilation = _per_axis(draw, st.integers(1, 4) | st.integers(1, 32), rank)
        return shrunk(kernel, 31), ones, shrunk(dilation, 1024)
    stride = _per_axis(draw, st.sampled_from([1, 1, 2, 2, 3, 4, 5]), rank)
    return kernel, tuple(map(min, kernel, stride)), ones


@st.composite
def conv_allowed(draw):
    """What cpp/kernels/allowlist.cpp gives oneDNN, with one size at a time up to its bound."""
    rank = draw(SPATIAL_RANKS)
    kernel, stride, dilation = _allowed_window(draw, rank)
    spans, taps = extents(kernel, dilation), math.prod(kernel)
    halves = [span // 2 for span in spans]
    padding, _ = _padding(draw, halves, halves)
    group, inputs, outputs = _grouping(draw, kernel)
    # The sizes that the cost grows with: the batch, channels, and windows beyond the first.
    sizes = [draw(BATCHES), group, inputs, outputs, *(draw(LENGTHS) for _ in kernel)]
    bounds = [2**14, 4096, 4096, 4096, *({1: 2**16, 2: 4096, 3: 512}[rank] // s for s in stride)]
    long = draw(st.integers(0, 3 * len(sizes)))
    if long < len(sizes):
        sizes[long] = draw(up_to(bounds[long]))

    def too_costly():
        batch, group, inputs, outputs, *steps = sizes
        windows = math.prod(n + span * bool(padding) // s for n, span, s in axes(steps))
        cells = batch * group * windows * max(inputs * taps, outputs)
        return cells > _COLUMN_LIMIT or group * inputs * outputs * taps > _COLUMN_LIMIT

    def axes(steps):
        return zip(steps, spans, stride, strict=True)

    while too_costly() and max(sizes) > 1:
        others = [i for i, n in enumerate(sizes) if i != long and n > 1]
        largest = max(others, key=sizes.__getitem__, default=long)
        sizes[largest] = (sizes[largest] + 1) // 2
    batch, group, inputs, outputs, *steps = sizes
    spatial = [span + (n - 1) * s + draw(st.integers(0, s - 1)) for n, span, s in axes(steps)]
    options = {"padding": padding, "stride": stride, "dilation": dilation, "group": group}
    shape, weight_shape = (batch, group * inputs, *spatial), (group * outputs, inputs, *kernel)
    return _convolution(draw, shape, weight_shape, group * outputs, options)


@st.composite
def conv_strided(draw):
    """Short strided rows with many filters, where a kernel that strays a few cells is far out."""
    rank = draw(SPATIAL_RANKS)
    taps = draw(st.integers(2, 5) | st.integers(2, {1: 31, 2: 11, 3: 7}[rank]))
    kernel = (*_per_axis(draw, st.integers(1, 3), rank - 1), taps)
    stride = tuple(map(min, kernel, _per_axis(draw, st.integers(2, 5), rank)))
    padding = tuple((pick(draw, 0, k // 2), pick(draw, 0, k // 2)) for k in kernel)
    spatial = (*(k + pick(draw, 1, 2) for k in kernel[:-1]), taps + draw(st.integers(0, 24)))
    inputs, outputs = pick(draw, 1, 2, 8), pick(draw, 256, 512, 1024, 2048)
    options = {"padding": padding, "stride": stride, "dilation": (1,) * rank, "group": 1}
    shape = (pick(draw, 1, 2), inputs, *spatial)
    return _convolution(draw, shape, (outputs, inputs, *kernel), outputs, options)


@st.composite
def conv_dilated(draw):
    """Dilated on every axis, with rows too long for a kernel to unroll, and ragged channels."""
    rank = pick(draw, 2, 2, 2, 3)
    kernel, dilation = (_per_axis(draw, st.integers(2, n), rank) for n in (3, 6 - rank))
    spans = extents(kernel, dilation)
    padding = tuple((pick(draw, 0, n // 2, n // 2), pick(draw, 0, n // 2, n // 2)) for n in spans)
    spatial = (*(n + pick(draw, 1, 2) for n in spans[:-1]), draw(st.integers(37, 70)))
    group = pick(draw, 1, 2, 3, 4)
    inputs, outputs = (draw(st.integers(1, 40 // (group * (rank - 1)))) for _ in range(2))
    options = {"padding": padding, "stride": (1,) * rank, "dilation": dilation, "group": group}
    shape, weight_shape = (pick(draw, 1, 2), group * inputs, *spatial), (group * outputs, inputs)
    return _convolution(draw, shape, (*weight_shape, *kernel), group * outputs, options)


@st.composite
def conv_fused(draw):
    """With the sum and the activation that recorded inference joins to it."""
    call = draw(conv_allowed() | conv() | conv_1x1() | conv_3x3() | conv_depthwise())
    x, W, _ = call.arguments
    geometry = {name: value for name, value in call.options.items() if name != "group"}
    shape = (x.shape[0], W.shape[0], *Windows(x.shape[2:], W.shape[2:], **geometry).positions)
    options = {**call.options, "activation": pick(draw, "relu", "relu6", None, *ACTIVATIONS)}
    return Call((*call.arguments, maybe(draw, Input(shape))), options)


@st.composite
def conv_transpose(draw):
    kernel, stride, dilation = _window(draw, draw(SPATIAL_RANKS))
    group, inputs, outputs = _grouping(draw, kernel)
    spans = extents(kernel, dilation)
    cells = group * max(inputs, outputs) * max(math.prod(kernel), math.prod(stride))
    lengths = [draw(BATCHES)] + [draw(LENGTHS) for _ in kernel]
    batch, *spatial = shrunk(lengths, _COLUMN_LIMIT // 2 // cells)
    same = all(span >= s for span, s in zip(spans, stride, strict=True))
    padding, trimmed = _padding(draw, [(span - 1) // 2 for span in spans], spans, same)
    options = {"stride": _spelled(draw, stride), "dilation": _spelled(draw, dilation)}
    if padding not in _SAME:
        extra = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
        options["output_padding"] = _spelled(draw, extra)
        axes = zip(spatial, spans, stride, trimmed, strict=True)
        spatial = [max(n, math.ceil((cut + 1 - span) / s) + 1) for n, span, s, cut in axes]
    shape, weight_shape = (batch, group * inputs, *spatial), (group * inputs, outputs, *kernel)
    options |= {"padding": padding, "group": group}
    return _convolution(draw, shape, weight_shape, group * outputs, options)


def with_activation(calls):
    return st.builds(
        lambda call, name: Call(call.arguments, {**call.options, "activation": name}),
        calls,
        ACTIVATION_NAMES,
    )


@st.composite
def im2col(draw):
    window = _window(draw, draw(st.integers(1, 4)))
    shape, options = _geometry(draw, *window, draw(LENGTHS))
    return Call((Input(shape),), {"kernel": _spelled(draw, window[0]), **options})


@st.composite
def col2im(draw):
    forward = draw(im2col())
    batch, channels, *spatial = forward.arguments[0].shape
    windows = Windows(spatial, **forward.options)
    shape = (batch, channels * math.prod(windows.kernel), math.prod(windows.positions))
    return Call((Input(shape),), {"spatial_shape": tuple(spatial), **forward.options})


def _pool(draw, dilations):
    rank = draw(SPATIAL_RANKS)
    kernel = _per_axis(draw, st.sampled_from([2, 3, 2, 3, 1, 4]) | _KERNELS[rank], rank)
    stride = pick(draw, kernel, _per_axis(draw, _STRIDES, rank))
    dilation = _per_axis(draw, dilations, rank)
    most = [k - 1 for k in kernel]
    shape, options = _geometry(draw, kernel, stride, dilation, draw(CHANNELS), most)
    options |= {"kernel": _spelled(draw, kernel), "ceil_mode": draw(st.booleans())}
    # Dilation can make a window step over the whole input.
    assume(Windows(shape[2:], **options).gather(np.ones((1, 1, *shape[2:]))).any(axis=2).all())
    if stride == kernel and draw(st.booleans()):
        del options["stride"]
    return shape, options


@st.composite
def max_pool(draw):
    shape, options = _pool(draw, _DILATIONS)
    return Call((Input(shape, pick(draw, ("normal",), ("normal", -9.0), ("ties",))),), options)


@st.composite
def avg_pool(draw):
    shape, options = _pool(draw, st.just(1))
    del options["dilation"]
    return Call((Input(shape),), {**options, "count_include_pad": draw(st.booleans())})


@st.composite
def globalaveragepool(draw):
    data_format = pick(draw, "channels_first", "channels_first", "channels_last")
    return Call((Input(draw(maps())),), {"data_format": data_format})


def _rounds_alike(old, new):
    """Whether a float32 ratio, which PyTorch uses, picks the same nearest cells as an exact one."""
    index = np.arange(new)
    rounded = np.floor(index.astype(np.float32) * (np.float32(old) / np.float32(new)))
    return np.array_equal(rounded, index * old // new)


@st.composite
def upsample(draw):
    shape = draw(maps(limit=8_000))
    rank, options = len(shape) - 2, {"mode": pick(draw, "nearest", "linear")}
    if options["mode"] == "linear":
        options["align_corners"] = draw(st.booleans())
    if draw(st.booleans()):
        scales = [2, 2, 2, 3, 1, 1.5, 2.5] + [0.5] * (min(shape[2:]) > 1)
        options["scale"] = _spelled(draw, _per_axis(draw, st.sampled_from(scales), rank))
    else:
        size = shrunk(_per_axis(draw, LENGTHS, rank), 200_000 // math.prod(shape[:2]))
        assume(all(map(_rounds_alike, shape[2:], size)))
        options["size"] = _spelled(draw, size)
    return Call((Input(shape),), options)
