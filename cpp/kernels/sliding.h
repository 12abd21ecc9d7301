// A window that slides over spatial axes, as convolution and im2col describe it.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// Along each axis, tap k of output o reads input o * stride + k * dilation - before.
struct Sliding {
  Shape in, out, kernel, stride, dilation, before;

  size_t rank() const { return in.size(); }
  int64_t reach(size_t axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  // The padding that the last window reads; negative if it stops short of the end.
  int64_t after(size_t axis) const {
    return (out[axis] - 1) * stride[axis] + reach(axis) - in[axis] - before[axis];
  }

  // Adds leading axes of length 1.
  Sliding widened(size_t to_rank) const {
    Sliding wide = *this;
    const size_t missing = std::max(to_rank, rank()) - rank();
    for (Shape* sizes : {&wide.in, &wide.out, &wide.kernel, &wide.stride, &wide.dilation})
      sizes->insert(sizes->begin(), missing, 1);
    wide.before.insert(wide.before.begin(), missing, 0);
    return wide;
  }
};

}  // namespace kancil
