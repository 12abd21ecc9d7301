"""Hypothesis strategies for shapes, and for the calls of ops that have no sliding window."""

import functools
import math

from hypothesis import strategies as st

from .calls import Call, Input

#: Vectors hold 8 or 16 channels, so faults gather around their multiples.
CHANNELS = st.one_of(
    st.sampled_from([1, 2, 3, 4, 7, 8, 9, 15, 16, 17]),
    st.sampled_from([1, 3, 16, 24, 31, 32, 33, 48, 64, 65, 96, 128]),
    st.integers(1, 130),
)
BATCHES = st.sampled_from([1, 2, 2, 3, 3, 4, 5, 8, 17])
LENGTHS = st.one_of(st.integers(1, 9), st.integers(1, 30))
SPATIAL_RANKS = st.sampled_from([1, 2, 2, 2, 3])
EPS = st.sampled_from([1e-5, 1e-3, 0.5])

WIDE = ("normal", 0.0, 3.0)
POSITIVE = ("uniform", 0.2, 3.0)
NONZERO = ("nonzero",)
PROBABILITY = ("uniform", 0.02, 0.98)


@functools.cache
def _indices(count):
    return st.sampled_from(range(count))


def pick(draw, *choices):
    # Making a strategy of the choices would take longer than drawing from it.
    return choices[draw(_indices(len(choices)))]


def maybe(draw, value):
    return value if draw(st.booleans()) else None


def axis_of(draw, shape):
    return draw(st.integers(-len(shape), len(shape) - 1))


@functools.cache
def up_to(bound):
    """Long lengths, as many in each octave, and often at or beside a power of two."""
    top = bound.bit_length() - 1
    octaves = st.integers(min(5, top), top).map(lambda bits: 2**bits)
    return octaves.flatmap(lambda n: st.sampled_from([n, n - 1, n + 1]) | st.integers(n // 2, n))


def shrunk(lengths, limit):
    """`lengths` with the longest halved until their product is within `limit`."""
    lengths = list(lengths)
    while math.prod(lengths) > max(limit, 1):
        lengths[lengths.index(max(lengths))] = (max(lengths) + 1) // 2
    return tuple(lengths)


@st.composite
def maps(draw, ranks=SPATIAL_RANKS, channels=CHANNELS, limit=60_000):
    """A shape (N, C, spatial...) of at most `limit` elements."""
    count = draw(channels)
    others = [draw(BATCHES)] + [draw(LENGTHS) for _ in range(draw(ranks))]
    batch, *spatial = shrunk(others, limit // count)
    return (batch, count, *spatial)


ANY_MAPS = maps(st.sampled_from([0, 1, 2, 2, 3]))
SHAPES = st.one_of(ANY_MAPS, maps(), st.tuples(st.integers(1, 300)))


def unary(fill=WIDE, **options):
    return st.builds(
        lambda shape, options: Call((Input(shape, fill),), options),
        SHAPES,
        st.fixed_dictionaries({}, optional=options),
    )


@st.composite
def _broadcastable(draw, shape):
    kept = shape[pick(draw, 0, 0, 0, *range(len(shape) + 1)) :]
    return tuple(pick(draw, n, 1) for n in kept)


@st.composite
def binary(draw, left=WIDE, right=WIDE, scalars=False, in_place=False):
    shape = draw(SHAPES)
    whole, part = st.just(shape), _broadcastable(shape)
    arguments = [Input(draw(whole if in_place else whole | part), left)]
    arguments.append(Input(draw(whole | part), right))
    if scalars and draw(st.booleans()):
        arguments[1 if in_place else pick(draw, 0, 1)] = pick(draw, 2, 0.5, 1, 3.25)
    return Call(tuple(arguments))


@st.composite
def integer_power(draw):
    return Call((Input(draw(SHAPES), NONZERO), pick(draw, 2, 3, 1, 0, -1, -2, 2.0)))


@st.composite
def reduction(draw):
    shape = draw(SHAPES)
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    axes = [pick(draw, axis, axis - len(shape)) for axis in axes]
    options = {"axes": pick(draw, axes, axes, axes, None), "keepdims": pick(draw, 1, 0)}
    return Call((Input(shape),), options)


@st.composite
def matmul(draw):
    rows, inner, columns = draw(CHANNELS), draw(CHANNELS), draw(CHANNELS)
    batch = tuple(draw(st.lists(st.integers(1, 4), max_size=2)))
    batches = st.just(batch) | _broadcastable(batch)
    return Call((Input((*draw(batches), rows, inner)), Input((*draw(batches), inner, columns))))


@st.composite
def long_sides(draw, longest=2**20, count=1):
    """The sides of `count` products: one is long, and the others as thin as that makes them."""
    long, limit = draw(up_to(longest)), 150_000 // count
    thin = [
        min(draw(CHANNELS | up_to(1024)), max(limit // long, pick(draw, 1, 2, 3))) for _ in "ab"
    ]
    return draw(st.permutations([long, *shrunk(thin, limit)]))


SIDES = st.tuples(CHANNELS, CHANNELS, CHANNELS) | long_sides(2**12) | long_sides()


@st.composite
def matmul_long(draw):
    batch = pick(draw, (2,), (2,), (3,), (4,), (2, 3), (1, 2), (17,), (draw(up_to(2**14)),))
    count = math.prod(batch)
    sides = draw(long_sides(2**13, count)) if count < 32 else [draw(LENGTHS) for _ in "mkn"]
    rows, inner, columns = shrunk(sides, 8_000_000 // count if count < 32 else 300_000 // count)
    batches = st.just(batch) | _broadcastable(batch)
    return Call((Input((*draw(batches), rows, inner)), Input((*draw(batches), inner, columns))))


@st.composite
def gemm(draw):
    rows, inner, columns = draw(SIDES)
    transA, transB = pick(draw, 0, 1), pick(draw, 0, 1)
    A = Input((inner, rows) if transA else (rows, inner))
    B = Input((columns, inner) if transB else (inner, columns))
    C = maybe(draw, Input(draw(_broadcastable((rows, columns)))))
    factors = {"alpha": pick(draw, 1.0, -0.5), "beta": pick(draw, 1.0, 2.5, 0.0)}
    return Call((A, B, C), {"transA": transA, "transB": transB, **factors})


@st.composite
def linear(draw):
    usual = st.tuples(BATCHES | CHANNELS, CHANNELS | st.just(800), CHANNELS)
    rows, inner, columns = draw(usual | SIDES)
    return Call((Input((rows, inner)), Input((inner, columns)), maybe(draw, Input((columns,)))))


@st.composite
def add_bias(draw):
    shape, axis = (draw(CHANNELS), draw(CHANNELS)), pick(draw, 0, 1)
    return Call((Input(shape), Input((shape[1 - axis],))), {"axis": axis})


def _off_center(draw, shape):
    return Input(shape, ("normal", pick(draw, 0.0, 0.5, -2.0), pick(draw, 1.0, 3.0)))


def _affine(draw, shape):
    scale, bias = Input(shape, NONZERO), Input(shape)
    return pick(draw, (scale, bias), (scale, bias), (None, None), (scale, None), (None, bias))


@st.composite
def batch_norm(draw, shapes=ANY_MAPS, **options):
    batch, channels, *spatial = draw(shapes)
    if batch * math.prod(spatial) == 1:
        batch = 2
    x, each = _off_center(draw, (batch, channels, *spatial)), (channels,)
    running = Input(each, differentiable=False), Input(each, POSITIVE, differentiable=False)
    optional = {"eps": EPS, "momentum": st.sampled_from([0.1, 0.0, 1.0])}
    options = draw(st.fixed_dictionaries(options, optional=optional))
    return Call((x, Input(each, NONZERO), Input(each), *running), options)


@st.composite
def instance_norm(draw):
    shape = draw(maps())
    return Call((_off_center(draw, shape), *_affine(draw, shape[1:2])), {"eps": draw(EPS)})


@st.composite
def group_norm(draw):
    shape = draw(ANY_MAPS)
    groups = pick(draw, *(n for n in range(1, shape[1] + 1) if shape[1] % n == 0))
    return Call((_off_center(draw, shape), groups, *_affine(draw, shape[1:2])), {"eps": draw(EPS)})


@st.composite
def layer_norm(draw):
    shape = draw(SHAPES)
    axis = pick(draw, -1, axis_of(draw, shape))
    arguments = (_off_center(draw, shape), *_affine(draw, shape[axis:]))
    return Call(arguments, {"axis": axis, "eps": draw(EPS)})


@st.composite
def cat(draw):
    shape = list(draw(maps(st.integers(0, 3), limit=10_000)))
    axis = pick(draw, 1, axis_of(draw, shape))
    pieces = []
    for _ in range(draw(st.integers(1, 4))):
        pieces.append(Input(tuple(shape)))
        shape[axis] = draw(st.just(shape[axis]) | (CHANNELS if axis == 1 else st.integers(1, 5)))
    return Call(tuple(pieces), {"axis": axis})


@st.composite
def split(draw):
    shape = draw(ANY_MAPS)
    axis = pick(draw, 1, axis_of(draw, shape))
    ends = sorted(draw(st.sets(st.integers(1, shape[axis]), max_size=3)) | {shape[axis]})
    parts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    keep = draw(st.lists(st.integers(0, len(parts) - 1), min_size=1, max_size=4))
    return Call((Input(shape),), {"axis": axis, "parts": parts, "keep": keep})


@st.composite
def reshape(draw):
    shape = draw(SHAPES)
    lengths = draw(st.permutations(shape))
    cut = draw(st.integers(0, len(shape)))
    target = pick(
        draw,
        tuple(lengths),
        (*lengths[:cut], -1),
        (math.prod(lengths[:cut]), 1, *lengths[cut:]),
        (0,) * cut + (-1,),
    )
    return Call((Input(shape),), {"shape": target})


@st.composite
def flatten(draw):
    shape = draw(ANY_MAPS)
    return Call((Input(shape),), {"axis": pick(draw, 1, axis_of(draw, shape))})


@st.composite
def transpose(draw):
    shape = draw(SHAPES)
    return Call((Input(shape),), {"shape": tuple(draw(st.permutations(range(len(shape)))))})


@st.composite
def index(draw):
    shape = draw(SHAPES)
    key = []
    for n in shape[: draw(st.integers(1, len(shape)))]:
        start = draw(st.integers(0, n - 1))
        stop = draw(st.integers(start + 1, n + 2))
        ranges = slice(start, stop), slice(start - n, None), slice(start, stop, pick(draw, 2, 3))
        key.append(pick(draw, slice(None), start, start - n, *ranges))
    return Call((Input(shape),), {"key": tuple(key)})


@st.composite
def softmax(draw):
    shape = draw(ANY_MAPS)
    options = {"axis": axis_of(draw, shape), "flatten": draw(st.booleans())}
    return Call((Input(shape, WIDE),), options)


@st.composite
def softmax_cross_entropy(draw):
    shape = draw(maps(st.sampled_from([0, 0, 1, 2, 3]), CHANNELS.map(lambda n: max(n, 2))))
    batch, classes, *spatial = shape
    options = {"label_smoothing": pick(draw, 0, 0, 0.1, 1.0)}
    if pick(draw, "indices", "indices", "rows") == "indices":
        ignored = options["ignore_index"] = pick(draw, None, None, 0, classes - 1, 255, -100)
        t = Input((batch, *spatial), ("labels", classes, ignored), differentiable=False)
    else:
        t = Input(shape, pick(draw, ("one_hot",), POSITIVE), differentiable=False)
    weight = maybe(draw, Input((classes,), POSITIVE, differentiable=False))
    return Call((Input(shape, WIDE), t, weight), options)


def elementwise_loss(target=WIDE, fill=WIDE):
    return SHAPES.map(lambda s: Call((Input(s, fill), Input(s, target, differentiable=False))))


def pair(shapes=SHAPES, fill=WIDE, **options):
    return shapes.map(lambda shape: Call((Input(shape, fill), Input(shape, fill)), options))


@st.composite
def where(draw):
    shape = draw(SHAPES)
    x, y, test = (draw(st.just(shape) | _broadcastable(shape)) for _ in range(3))
    fill = pick(draw, ("ties",), ("indices", 2))
    return Call((Input(x), Input(y), Input(test, fill, differentiable=False)))


SMALL_SHAPES = maps(st.integers(0, 3), limit=3000) | st.tuples(st.integers(1, 300))


@st.composite
def slice_axes(draw):
    shape = draw(SHAPES)
    axes = draw(st.lists(st.integers(-len(shape), -1), min_size=1, unique=True))
    starts = [draw(st.integers(-shape[axis], shape[axis] - 1)) for axis in axes]
    steps = [pick(draw, 1, 2, -1, -3) for _ in axes]
    ends = [
        pick(draw, step * 2**63, step * 2**63, start + 2)
        for start, step in zip(starts, steps, strict=True)
    ]
    return Call((Input(shape), starts, ends, axes, steps))


@st.composite
def gather(draw):
    shape = draw(SMALL_SHAPES)
    axis, picks = axis_of(draw, shape), tuple(draw(st.lists(st.integers(1, 6), max_size=2)))
    return Call((Input(shape), Input(picks, ("indices", shape[axis]), differentiable=False), axis))


@st.composite
def elements(draw, scatter=False):
    shape = draw(ANY_MAPS)
    axis, picks = axis_of(draw, shape), [pick(draw, n, n, (n + 1) // 2) for n in shape]
    picks[axis] = draw(st.integers(1, 6))
    arguments = Input(shape), Input(tuple(picks), ("indices", shape[axis]), differentiable=False)
    if not scatter:
        return Call((*arguments, axis))
    return Call((*arguments, Input(tuple(picks)), axis), {"reduction": pick(draw, "none", "add")})


@st.composite
def pad(draw):
    shape = draw(SMALL_SHAPES)
    pads = [pick(draw, 0, 0, 1, 2, 5) for _ in shape * 2]
    mode = pick(draw, "constant", "reflect", "edge", "wrap")
    return Call((Input(shape), mode, pads, pick(draw, 0.0, -1.5)))


@st.composite
def tile(draw):
    repeats = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    return Call((Input(draw(SMALL_SHAPES)), repeats))


@st.composite
def repeat(draw):
    shape = draw(SMALL_SHAPES)
    axis = axis_of(draw, shape)
    each = [(i + 1) % 3 for i in range(shape[axis])]
    return Call((Input(shape), *pick(draw, (2, axis), (3, None), (each, axis))))


@st.composite
def blocks(draw, deep):
    (n, c, h, w), size = draw(maps(st.just(2), limit=5000)), pick(draw, 2, 3, 1)
    shape = (n, c * size**2, h, w) if deep else (n, c, h * size, w * size)
    return Call((Input(shape), size, pick(draw, "DCR", "CRD")))
