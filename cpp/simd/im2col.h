// The copies that lay a convolution's windows out for a matrix product.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Adjacent cells of a row that are adjacent in an image too, or that are all padding.
struct Run {
  int64_t offset, length;
  bool padding;
};

// Rows of a tile, `pitch` apart, whose windows in the image are `step` apart and have the same
// runs.
struct Windows {
  int64_t count, pitch, step;
  const Run *runs, *end;
};

struct Im2colLoops {
  // Fills rows from their runs, or adds them to those. Filling may spoil a vector past each row.
  void (*gather)(float* rows, const float* image, const Windows&);
  void (*scatter)(const float* rows, float* image, const Windows&);
  // Sets `count` floats from columns `first` onwards of a line, or if `half` pairs of bfloat16 from
  // two. What lies outside [0, width), or in a null line, is zero. It may spoil a vector past the
  // end.
  void (*pad_line)(const float* const* lines, int64_t width, int64_t first, int64_t count,
                   bool half, float* words);
};

}  // namespace kancil::simd
