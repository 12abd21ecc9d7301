"""Hypothesis strategies for the calls of attention."""

from hypothesis import strategies as st

from .calls import Call, Input
from .draws import pick

#: A tile has up to 96 queries and 256 keys, and short sequences keep their weights.
TOKENS = st.integers(1, 40) | st.integers(41, 330) | st.sampled_from([96, 97, 256, 257, 530])
WIDTHS = st.sampled_from([1, 3, 8, 16, 17, 24, 32, 64, 80])


@st.composite
def attention(draw, keep=False):
    queries = draw(TOKENS)
    keys, width = queries if draw(st.booleans()) else draw(TOKENS), draw(WIDTHS)
    batch = pick(draw, (2, 3), (1, 1), (3, 1), (1, 2), (2,), (), (2, 1, 2))

    def broadcast(shape):
        shape = tuple(pick(draw, n, n, 1) for n in shape)
        return shape[pick(draw, 0, 0, 1, 2) :]

    shapes = [(queries, width), (keys, width), (keys, pick(draw, width, draw(WIDTHS)))]
    shared = pick(draw, (), (), (1, 2), (0,), (2,))
    batches = [broadcast(batch) if i in shared else batch for i in range(3)]
    arguments = [Input((*b, *shape)) for b, shape in zip(batches, shapes, strict=True)]
    shape = broadcast((*batch, queries, keys))
    if keep:
        arguments.append(Input(shape, ("labels", 2), differentiable=False))
    elif draw(st.booleans()):
        arguments.append(Input(shape, ("normal", 0.0, 2.0)))
    options = {"causal": pick(draw, False, False, True), "scale": pick(draw, None, None, 0.3, -1.0)}
    return Call(tuple(arguments), options)
