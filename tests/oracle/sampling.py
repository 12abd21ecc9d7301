"""Reading an image at given places, as a product with one matrix of weights for each axis."""

import numpy as np

from .bound import Result, Terms, terms


def _padded(at, side, padding, aligned):
    """The place inside the image, and its slope."""
    slope = np.ones_like(at)
    if padding == "reflection" and side > aligned:
        low, span = (0, side - 1) if aligned else (-0.5, side)
        turns, rest = np.divmod(at - low, span)
        at, slope = low + np.where(turns % 2, span - rest, rest), 1 - 2 * (turns % 2)
    if padding == "zeros":
        return at, slope
    return np.clip(at, 0, side - 1), slope * ((at > 0) & (at < side - 1))


def _cubic(d):
    near, far = np.poly1d([1.25, -2.25, 0, 1]), np.poly1d([-0.75, 3.75, -6, 3])
    pairs = (near, far), (near.deriv(), far.deriv())
    value, slope = (np.where(np.abs(d) < 1, f(np.abs(d)), g(np.abs(d))) for f, g in pairs)
    return value, slope * np.sign(d)


def _weights(at, side, mode, *padding):
    """Of each cell, and their slopes by the place."""
    at, cells = at[..., None], np.arange(side)
    if mode == "cubic":
        taps = [np.floor(at) + i for i in range(-1, 3)]
        return sum(
            np.array(_cubic(at - t)) * (_padded(t, side, *padding)[0] == cells) for t in taps
        )
    at, slope = _padded(at, side, *padding)
    if mode == "nearest":
        return np.array([np.rint(at) == cells, np.zeros((*at.shape[:-1], side))])
    d = at - cells
    return np.array([np.maximum(1 - np.abs(d), 0), -np.sign(d) * (np.abs(d) < 1) * slope])


def _contract(spec, sums, *factors):
    squares = np.einsum(spec, sums.squares, *(f * f for f in factors), optimize=True)
    return Terms(np.einsum(spec, sums.value, *factors, optimize=True), squares)


def grid_sample(x, grid, mode, padding_mode, align_corners):
    sides, letters = np.array(x.shape[2:]), "dhw"[5 - x.ndim :]
    places = grid.reshape(len(x), -1, len(sides))[..., ::-1]
    scale = (sides - align_corners) / 2
    at = (places + 1) * scale - 0.5 * (not align_corners)
    pairs = [
        _weights(at[..., i], n, mode, padding_mode, align_corners) for i, n in enumerate(sides)
    ]
    weights, each = [w for w, _ in pairs], ",".join(f"np{axis}" for axis in letters)
    reading, shape = f"nc{letters},{each}->ncp", (*x.shape[:2], *grid.shape[1:-1])

    def pullback(dy):
        dy, columns = dy.reshape((*x.shape[:2], -1)), []
        for i, (_, slope) in enumerate(pairs):
            change = _contract(reading, terms(x), *weights[:i], slope, *weights[i + 1 :])
            change += Terms(np.zeros(()), (x * x).mean())  # taps on one cell cancel
            columns.insert(0, (dy * change).sum(1) * scale[i])
        dgrid = Terms(
            *(np.stack([getattr(c, k) for c in columns], -1) for k in ("value", "squares"))
        )
        return [_contract(f"ncp,{each}->nc{letters}", dy, *weights), dgrid.reshape(grid.shape)]

    clearance = np.abs(2 * at - np.rint(2 * at)).min(-1).reshape(len(x), 1, *shape[2:])
    return Result(
        _contract(reading, terms(x), *weights).reshape(shape), pullback, clearance=clearance
    )


def affine_grid(theta, size, align_corners):
    def line(n):
        i = np.arange(n)
        return (2 * i - n + 1) / max(n - 1, 1) if align_corners else (2 * i + 1) / n - 1

    axes = np.meshgrid(*map(line, size[2:]), indexing="ij")
    points = np.stack([*axes[::-1], np.ones(size[2:])]).reshape(len(axes) + 1, -1)
    return Result(
        _contract("nij,jp->npi", terms(theta), points).reshape((len(theta), *size[2:], -1)),
        lambda dy: [_contract("npi,jp->nij", dy.reshape((len(theta), -1, len(axes))), points)],
    )
