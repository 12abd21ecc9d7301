// Depthwise convolution of one vector of channels, on a tile that already holds its padding.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// A box of positions in a tensor, with its steps in elements. Each has `lanes` channels.
struct Box {
  int64_t size[3], step[3];
  int lanes;
  bool half;
};

// Position (d, h, w) of a box reads tile[d * step[0] + h * step[1] + w * step[2] + offset[t]] for
// each tap t, whose weights are the vector at weight[t]. All count floats.
struct Stencil {
  const float* tile;
  int64_t step[3];
  const int64_t *offset, *weight;
  int64_t taps;
};

struct DepthwiseLoops {
  // Fills a dense tile of `size` vectors with the box at `corner`, and zeros around it.
  void (*fill)(const void* from, const Box&, float* tile, const int64_t* size,
               const int64_t* corner);
  void (*convolve)(const Stencil&, const float* weights, const float* bias, void* out, const Box&);
  // Adds each tap's sum of products with `dy` to its weights.
  void (*correlate)(const Stencil&, float* weights, const void* dy, const Box&);
};

}  // namespace kancil::simd
