// Convolutions and products of quantized tensors. A product is a 1x1 convolution along its rows.
#pragma once

#include <array>

#include "kernels/sliding.h"
#include "simd/int8.h"

namespace kancil {

inline Layout codes_of(const Shape& shape, bool rows = false) {
  return {shape, Type::u8, rows ? Format::plain : Format::channels_last};
}

// The cells of a map of up to 3 axes, which may reach past it.
struct Box {
  std::array<int64_t, 3> first, extent;
};
// Copies them from a channels-last map, with `zero` for those outside it.
void gather(const uint8_t* x, const Shape& size, int64_t channels, const Box& box, uint8_t zero,
            uint8_t* to);

// The inputs are the codes of x and of the weights, the weights' scales, a bias, and perhaps the
// codes of an addend.
struct Int8Conv {
  explicit Int8Conv(const Problem& problem);

  // With its operands, and room for the gains and biases of `slots` channels at offset 0.
  Kernel kernel(int64_t slots) const;
  bool depthwise() const { return groups > 1 && groups == in_channels && groups == out_channels; }
  int64_t weight_at(int64_t out, int64_t in, int64_t tap) const;  // `in` counts within its group

  std::string form;  // "conv", "transposed", "rows" or "turned_rows"
  std::vector<Layout> operands;
  Layout y;
  int64_t batch, groups, in_channels, out_channels, taps;
  Sliding window;  // of a transposed convolution, `in` and `out` are its own
  uint8_t zero;
  bool narrow;  // whether the weights are from -64 to 64
  // A sum becomes sum * weight scale * `gain` + bias * `bias_gain` + `shift`, and is then ended.
  float gain, bias_gain, shift;
  simd::Ending ending;
};

std::optional<Kernel> onednn_int8_conv(const Int8Conv& conv, const Problem& problem);
Kernel direct_int8_conv(const Int8Conv& conv, int threads);

}  // namespace kancil
