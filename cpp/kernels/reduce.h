// Sums a dense array over some of its axes, in an order that threads do not change.
#pragma once

#include "kernels/kernel.h"
#include "simd/elementwise.h"

namespace kancil {

class Reduction {
 public:
  struct Axis {
    int64_t extent;
    bool summed;
  };
  // It takes its scratch memory from the kernel.
  Reduction(const std::vector<Axis>& axes, Kernel& kernel);

  // Of `whole`, it reads x, out, scale, half and term.
  void operator()(const Call& call, simd::SumRows whole) const;

 private:
  // Sums (outer, rows, inner) to (outer, ceil(rows / chunk), inner). Short chunks, summed again by
  // the next stage, bound the rounding error.
  struct Stage {
    int64_t outer, rows, inner, chunk;
    size_t scratch;
    int64_t parts() const { return ceil_div(rows, chunk); }
    void run(simd::SumRows whole) const;
  };
  std::vector<Stage> stages_;
};

}  // namespace kancil
