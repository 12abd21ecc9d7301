// For each row of a depthwise convolution's result, the lines of taps that reach it. So the loops
// know nothing of axes, directions or padding. The rows are grouped in bands, which suit a task.
#pragma once

#include "kernels/conv/conv.h"
#include "simd/depthwise.h"

namespace kancil {

// A tensor as vectors of channels.
struct Maps {
  Planes view;
  int64_t offset(int64_t sample, int64_t channel) const {
    return (sample * view.blocks + channel / view.lanes) * view.positions * view.lanes +
           channel % view.lanes;
  }
};

struct StencilPlan {
  Maps source, target;
  simd::Stencil stencil;
  std::vector<simd::Line> lines;
  std::vector<simd::StencilRow> rows;  // and one that marks the map's end
  std::vector<int64_t> bands = {0};    // the first row of each, and the end
  int64_t channels;                    // with those that pad both tensors

  explicit StencilPlan(const Conv& c);
  StencilPlan(const StencilPlan&) = delete;  // the stencil points into the lines
  // Whether the lists would be of a modest size.
  static bool fits(const Sliding& s);

  int64_t band_count() const { return std::ssize(bands) - 1; }

  // Calls body(part, its map's offset in the target) for parts [first, end) of the batch's bands.
  void each_part(const void* from, int64_t channel, int64_t first, int64_t end, auto body) const {
    const int lanes = std::min(machine().lanes, channels - channel);
    int64_t sample = first / band_count(), band = first % band_count();
    int64_t in = source.offset(sample, channel), out = target.offset(sample, channel);
    for (; first < end; ++first) {
      body(simd::StencilPart{&rows[bands[band]], rows.data() + bands[band + 1],
                             advance(from, in, stencil.half), lanes},
           out);
      if (++band < band_count()) continue;
      band = 0, in += source.offset(1, 0), out += target.offset(1, 0);
    }
  }
};

}  // namespace kancil
