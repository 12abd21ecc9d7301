// The transforms of Winograd's convolution F(side, taps), along one axis or two.
//
// Along each, a tile of side + taps - 1 inputs becomes as many points, and so does a filter. At
// each point the convolution is a matrix product over channels, and the products become `side`
// outputs.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Tile t has the origin t % spread + t / spread * spread * side. Its cell i is at
// start + scale * (origin + i * spread). A side of 1 says that the axis is not transformed.
struct TiledAxis {
  int64_t size, stride, tiles, side, spread, scale;
};

// Volumes in any Format. Channel c of a position is at c / lanes * block + c % lanes.
//
// A column is a tile of each axis in one sample, counted in that order of memory. It goes down
// through slices, which are the cells of the first axis. That axis is never transformed.
struct TiledImages {
  TiledAxis axes[3];
  int64_t channels, lanes, block, image;
  int64_t soon;  // from a tile to one that comes up shortly
  bool half;
};

// One matrix per point, `point` floats apart, with rows `row` apart and a column per channel.
struct Points {
  float* data;
  int64_t row, point;
};

// Some of the tiles of neighbouring columns, counted slice by slice, which are the rows of the
// matrices; and some channels, which start on a vector.
struct TileRange {
  int64_t column, columns, row, rows, channel, channels;
};

// y = clip(y + bias + addend). Either pointer may be null.
struct Epilogue {
  const float* bias;
  const void* addend;
  float low, high;
};

// Filters are (out / W, in / W, taps, W in, W out), zero-padded. A range of them has a row for
// each input channel and a column for each output channel, both from the start of a vector. `tap`
// lists those that are transformed together, with -1 for a zero.
struct FilterRange {
  int64_t in_vectors, taps, row, rows, column, columns;
  const int64_t* tap;
};

// `start` has an entry for each axis.
struct Transforms {
  using ToPoints = void (*)(const void*, const TiledImages&, const TileRange&, const int64_t* start,
                            const Points&);
  int axes, side, taps;
  ToPoints inputs;
  void (*outputs)(const Points&, const TileRange&, const int64_t* start, const TiledImages&,
                  const Epilogue&, void* y);
  // If `transposed`, rows are output channels, as the input's gradient needs.
  void (*filters)(const float* w, const FilterRange&, bool transposed, const Points&);
  // The adjoints of `outputs` and `filters`.
  ToPoints output_gradients;
  void (*filter_gradients)(const Points&, const FilterRange&, float* dw, bool accumulate);
};

// The baseline build has none.
struct WinogradLoops {
  Transforms sizes[14];
};

}  // namespace kancil::simd
