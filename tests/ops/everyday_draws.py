"""Calls of the ops that order, pick, sample and weigh."""

from hypothesis import strategies as st

from .calls import Call, Input
from .draws import NONZERO, SHAPES, SMALL_SHAPES, WIDE, axis_of, maps, pick

_SIDES = st.integers(1, 7)


@st.composite
def along(draw, fill=WIDE, **options):
    shape = draw(SHAPES)
    return Call((Input(shape, fill),), {"axis": axis_of(draw, shape), **options})


@st.composite
def stack(draw):
    shape = draw(SMALL_SHAPES)
    return Call((Input(shape),) * draw(st.integers(1, 3)), {"axis": axis_of(draw, (*shape, 1))})


@st.composite
def roll(draw):
    shape = draw(SHAPES)
    return Call((Input(shape), draw(st.integers(-40, 40)), pick(draw, None, axis_of(draw, shape))))


@st.composite
def topk(draw):
    shape = draw(SHAPES)
    axis = axis_of(draw, shape)
    k = pick(draw, 1, shape[axis], draw(st.integers(1, shape[axis])))
    return Call((Input(shape, pick(draw, WIDE, ("ties",))), k, axis, draw(st.booleans())))


@st.composite
def picks(draw):
    shape, count = draw(maps(limit=3000)), draw(_SIDES)
    rows = Input((count,), ("indices", shape[0]), differentiable=False)
    columns = Input(pick(draw, (count,), (2, 1)), ("indices", shape[-1]), differentiable=False)
    return Call((Input(shape), rows, columns))


@st.composite
def assign(draw):
    shape = draw(SMALL_SHAPES)
    key = tuple(slice(draw(st.integers(0, n - 1)), None, pick(draw, 1, 1, 2, -1)) for n in shape)
    part = [pick(draw, len(range(n)[k]), 1) for n, k in zip(shape, key, strict=True)]
    return Call((Input(shape), Input(tuple(part))), {"key": key})


@st.composite
def einsum(draw):
    equation = pick(draw, "ab,bc->ac", "abc,acd->dba", "abcd,cb->da", "a,b->ba", "abc,abc->b")
    sizes = {letter: draw(st.integers(1, 12)) for letter in "abcd"}
    operands = equation.partition("->")[0].split(",")
    return Call(tuple(Input(tuple(map(sizes.get, x))) for x in operands), {"equation": equation})


@st.composite
def adaptive_avg_pool(draw):
    shape = draw(maps(limit=20_000))
    return Call((Input(shape), [draw(_SIDES) for _ in shape[2:]]))


@st.composite
def grid_sample(draw):
    rank, batch, channels = pick(draw, 2, 2, 3), pick(draw, 1, 2), pick(draw, 1, 3, 17)
    old, new = ([draw(_SIDES) for _ in range(rank)] for _ in "ab")
    mode = pick(draw, "linear", "nearest", "cubic" if rank == 2 else "linear")
    tensors = Input((batch, channels, *old)), Input((batch, *new, rank), ("uniform", -1.7, 1.7))
    return Call((*tensors, mode, pick(draw, "zeros", "border", "reflection"), draw(st.booleans())))


@st.composite
def affine_grid(draw):
    rank, batch = pick(draw, 2, 3), pick(draw, 1, 3)
    size = [batch, 2, *(draw(st.integers(2, 7)) for _ in range(rank))]
    return Call((Input((batch, rank, rank + 1), NONZERO), size, draw(st.booleans())))


@st.composite
def labelled(draw, **options):
    batch, classes, *spatial = shape = draw(maps(channels=st.integers(2, 20), limit=20_000))
    labels = Input((batch, *spatial), ("labels", classes), differentiable=False)
    return Call((Input(shape), labels), draw(st.fixed_dictionaries(options)))
