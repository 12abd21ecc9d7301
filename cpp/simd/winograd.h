// The transforms of Winograd's F(m x m, r x r) convolution, for m of 2 or 4 and r of 3 or 5.
//
// A tile of (m + r - 1)^2 inputs becomes as many points, and so does a filter. At each point the
// convolution is a matrix product over channels, and the products become m^2 outputs.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Images in any Format, cut into `down` x `across` tiles each, the first starting at (top, left).
// Channel c of a position is at c / lanes * block + c % lanes.
struct TiledImages {
  int64_t height, width, channels, lanes, block, image;
  int64_t down, across, top, left;
  bool half;
};

// One matrix per point, `point` floats apart, with rows `row` apart and a column per channel.
struct Points {
  float* data;
  int64_t row, point;
};

// Some tiles, which are the rows, and some channels, which start on a vector.
struct TileRange {
  int64_t tile, tiles, channel, channels;
};

// y = clip(y + bias + addend). Either pointer may be null.
struct Epilogue {
  const float* bias;
  const void* addend;
  float low, high;
};

// Filters are (out / W, in / W, r^2 taps, W in, W out), zero-padded. A range of them has a row for
// each input channel and a column for each output channel, both from the start of a vector.
struct FilterRange {
  int64_t in_vectors, row, rows, column, columns;
};

struct WinogradLoops {
  struct Size {
    void (*inputs)(const void* x, const TiledImages&, const TileRange&, const Points&);
    void (*outputs)(const Points&, const TileRange&, const TiledImages&, const Epilogue&, void* y);
    // If `transposed`, rows are output channels and the taps are mirrored, as the input's gradient
    // needs.
    void (*filters)(const float* w, const FilterRange&, bool transposed, const Points&);
    // The adjoints of `outputs` and `filters`. The second sums `copies` sets of points.
    void (*output_gradients)(const void* dy, const TiledImages&, const TileRange&, const Points&);
    void (*filter_gradients)(const Points&, int64_t copies, int64_t copy_step, const FilterRange&,
                             float* dw, bool accumulate);
  } sizes[2][2];

  const Size& of(int side, int taps) const { return sizes[side == 4][taps == 5]; }
};

}  // namespace kancil::simd
