// How one axis of any convolution becomes short ones at stride 1.
//
// A stride splits the input, or its gradient, into phases. A long kernel splits into pieces. A
// dilation spreads the cells of each tile. Every tile of the source is then read from several
// starts, every tile of the target is written at several, and a filter of `taps` joins each pair.
#pragma once

#include "kernels/sliding.h"
#include "simd/winograd.h"

namespace kancil::winograd {

// The source and the target are x and y, except that the input's gradient goes from dy to dx.
class Cut {
 public:
  // The axis has no stride, or no dilation. A `side` and `taps` of 1 leave it untransformed.
  Cut(const Sliding& window, size_t axis, bool transposed, int64_t side, int64_t taps);

  // The kernel's tap that is tap `i` between two starts, or -1.
  int64_t tap(int64_t source, int64_t target, int64_t i) const;
  // A bit for each point at which their filter is not always zero.
  unsigned live(int64_t source, int64_t target) const;
  // The products that a tile takes, over all pairs of starts.
  int64_t products() const;
  int64_t points() const { return side + taps - 1; }
  int64_t tiles() const;
  simd::TiledAxis tiled(bool source, int64_t memory_stride) const;

  int64_t side, taps, kernel, stride, dilation;
  Shape sources, targets;

 private:
  void place_targets(int64_t first);

  int64_t in_, out_, before_, origins_;
  bool transposed_;
};

}  // namespace kancil::winograd
