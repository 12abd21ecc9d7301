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

  // The taps of all the windows of one map, without those that fall in the padding around it.
  double taps_inside() const {
    double all = 1;
    for (size_t i = 0; i < rank(); ++i) {
      const auto windows_before = [&](int64_t cell) {
        return std::min(ceil_div(std::max<int64_t>(cell, 0), stride[i]), out[i]);
      };
      double taps = 0;
      for (int64_t k = 0, first = before[i]; k < kernel[i]; ++k, first -= dilation[i])
        taps += windows_before(first + in[i]) - windows_before(first);
      all *= taps;
    }
    return all;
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
