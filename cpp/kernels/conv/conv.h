// Convolution in its three directions. conv.cpp chooses among the implementations declared here.
#pragma once

#include "kernels/sliding.h"

namespace kancil {

// The inputs are (x, W, optional bias, optional addend), (dy, W, optional addend) and (x, dy).
enum class Direction { forward, data, weights };

struct Conv {
  Conv(const Problem& problem, Direction direction);

  // The kernel's operands, from the layouts of x, W and y, or of their gradients.
  Kernel kernel(std::string implementation, const Layout& x, const Layout& w,
                const Layout& y) const;
  bool depthwise() const { return groups > 1 && groups == in_channels && groups == out_channels; }
  // The Format for our own kernels, which is the one that oneDNN's around them will use.
  Format own_format() const;
  bool prefers_channels_last() const;
  // Whether the CPU's matrix units can take it. Only oneDNN has kernels for those.
  bool suits_amx() const { return device.compute_type == Type::bf16 && machine().amx; }
  bool fused() const { return adds || !activation.empty(); }

  Device& device;
  Direction direction;
  Shape x, w, y;
  int64_t batch, groups, in_channels, out_channels;
  Sliding window;

  // y = activation(conv + bias + addend), where the last two need `inference`. Of the other
  // directions, only dx can have an addend.
  bool biased = false, inference = false, adds = false;
  std::string activation;
  float a = 0, b = 0;
};

// An odd number of cache lines between rows spreads a column over all the cache's sets.
constexpr int64_t pitch_of(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Empty for a problem that is not on the allowlist.
std::optional<Kernel> onednn_conv(const Conv& conv);
// These four are empty for a problem that is not theirs, or that they would not speed up.
std::optional<Kernel> winograd_conv(const Conv& conv);
std::optional<Kernel> direct_conv(const Conv& conv);
std::optional<Kernel> widened_conv(const Conv& conv);
std::optional<Kernel> depthwise_conv(const Conv& conv);
// Both gradients of a depthwise convolution, from (dy, W, x) to (dx, dW). It takes the data's Conv.
std::optional<Kernel> depthwise_gradients(const Conv& conv);
// Takes any problem, in bounded scratch memory and with 64-bit offsets.
Kernel general_conv(const Conv& conv);
// Its time, in that of one multiply-add on one channel.
double general_conv_cost(const Conv& conv);

}  // namespace kancil
