"""The geometry of a window that slides over the spatial axes."""

import math

import numpy as np


def per_axis(value, rank):
    return (value,) * rank if np.isscalar(value) else tuple(value)


def extents(kernel, dilation):
    """The number of cells that a dilated kernel spans on each axis."""
    return [(k - 1) * d + 1 for k, d in zip(kernel, per_axis(dilation, len(kernel)), strict=True)]


def padding_pairs(padding, same_totals):
    """Any form of padding as (begin, end) pairs, given how much "same" needs on each axis."""
    if padding == "same_upper":
        return [(total // 2, total - total // 2) for total in same_totals]
    if padding == "same_lower":
        return [(total - total // 2, total // 2) for total in same_totals]
    return [per_axis(pad, 2) for pad in per_axis(padding, len(same_totals))]


class Windows:
    """The windows over maps of shape `spatial`; `positions` counts them along each axis."""

    def __init__(self, spatial, kernel, stride=1, padding=0, dilation=1, ceil_mode=False):
        self.spatial = tuple(spatial)
        self.kernel, self.stride, self.dilation = (
            per_axis(value, len(spatial)) for value in (kernel, stride, dilation)
        )
        axes = list(zip(spatial, extents(self.kernel, dilation), self.stride, strict=True))
        same = [max((math.ceil(n / s) - 1) * s + extent - n, 0) for n, extent, s in axes]
        self.padding = padding_pairs(padding, same)
        self.positions, self.overhang = (), ()
        for (n, extent, s), (begin, end) in zip(axes, self.padding, strict=True):
            room = begin + n + end - extent
            last = math.ceil(room / s) if ceil_mode else room // s
            if ceil_mode and last * s >= begin + n:
                last -= 1
            self.positions += (last + 1,)
            self.overhang += (max(last * s - room, 0),)

    def gather(self, x, fill=0.0, overhang_fill=0.0):
        """(N, C, spatial...) to (N, C, cells of a window, positions...)."""
        padded = self._pad(x, fill, overhang_fill)
        return np.stack([padded[tap] for tap in self._taps()], axis=2)

    def scatter(self, cells):
        """The adjoint of `gather`."""
        padded = self._pad(np.zeros(cells.shape[:2] + self.spatial), 0.0, 0.0)
        for index, tap in enumerate(self._taps()):
            padded[tap] += cells[:, :, index]
        inside = (slice(b, b + n) for n, (b, _) in zip(self.spatial, self.padding, strict=True))
        return padded[..., *inside]

    def _pad(self, x, fill, overhang_fill):
        x = np.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=fill)
        overhang = [(0, cells) for cells in (0, 0, *self.overhang)]
        return np.pad(x, overhang, constant_values=overhang_fill)

    def _taps(self):
        """For each cell of the kernel, the slice of the padded input that it meets."""
        for cell in np.ndindex(self.kernel):
            axes = zip(cell, self.dilation, self.stride, self.positions, strict=True)
            yield ..., *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in axes)
