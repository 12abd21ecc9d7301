// Convolution in its three directions. Each implementation makes an offer, and conv.cpp takes the
// cheapest.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/sliding.h"

namespace kancil {

// The inputs are (x, W, optional bias), (dy, W) and (x, dy).
enum class Direction { forward, data, weights };

struct Conv {
  Conv(const Problem& problem, Direction direction);

  // The kernel's operands, from the layouts of x, W and y, or of their gradients.
  Kernel kernel(std::string implementation, const Layout& x, const Layout& w,
                const Layout& y) const;
  bool depthwise() const { return groups > 1 && groups == in_channels && groups == out_channels; }
  bool half() const { return device.compute_type == Type::bf16; }
  // Whether the CPU's matrix units can take it. Only oneDNN has kernels for those.
  bool suits_amx() const { return half() && machine().amx; }
  // oneDNN lays out inference channels-last, but on AVX2 its blocked kernels are the faster ones.
  bool prefers_channels_last() const { return inference && machine().isa == simd::Isa::avx512; }
  // The Format that oneDNN's kernels around it will use, in whole vectors.
  Format native_format(const Shape& shape) const;
  Layout stored(const Shape& shape, Format f) const { return {shape, device.compute_type, f}; }
  // That of a multiply-add in our product, where oneDNN's costs 1.1.
  double product_cost() const;
  // How one of our own kernels would apply the epilogue.
  Kernel::Form own_form() const;

  const Problem& problem;  // which ends when the kernel is made
  Device& device;
  Direction direction;
  Shape x, w, y;
  int64_t batch, groups, in_channels, out_channels;
  Sliding window;
  bool biased, inference;
  // Channels-last where the tensor comes so or is wished so, and else native.
  Format x_format, y_format;
};

// The epilogue in one of our own kernels: a sum and a clip for its loops, or else anything, on each
// part of the result while that is in cache.
struct Finish {
  // Takes it, once the kernel has listed its own operands.
  Finish(const Conv& conv, Kernel& kernel, bool interprets = true);

  const void* addend(const Call& call) const {
    return addend_input ? call.inputs[*addend_input] : nullptr;
  }

  std::optional<size_t> addend_input;
  float low = -INFINITY, high = INFINITY;
  std::optional<Epilogue> interpreted;
};

struct Offer {
  double cost;  // in machine.h's unit, without the epilogue and the reorders of x and y
  Layout x, y;
  Kernel::Form epilogue;
  std::function<Kernel()> make;
};

// Each is empty for a problem that is not its own.
std::optional<Offer> onednn_conv(const Conv& conv);
std::optional<Offer> winograd_conv(const Conv& conv);
std::optional<Offer> pointwise_conv(const Conv& conv);
std::optional<Offer> patches_conv(const Conv& conv);
std::optional<Offer> first_layer_conv(const Conv& conv);
std::optional<Offer> depthwise_conv(const Conv& conv);
std::optional<Offer> depthwise_3x3_conv(const Conv& conv);
// Takes any problem, in bounded scratch memory and with 64-bit offsets.
Offer general_conv(const Conv& conv);

// Both gradients, from (dy, W, x) to (dx, dW), of a data gradient that `depthwise_conv` takes.
Kernel depthwise_gradients(const Conv& conv);

// The multiply-adds that a weight costs however few positions use it, since it comes from memory.
constexpr double kWeightFetch = 12;

// That of a depthwise kernel whose taps each cost so much.
inline double depthwise_cost(const Conv& c, double tap) {
  return (tap * product(c.window.kernel) + 8) * c.batch * product(c.window.out) *
         round_up(c.groups, machine().lanes);
}

// Weights as (vector of output channels, tap, depth, lane), where `depth` counts the axes between
// the first and the last `tap_axes`. In `paired` ones, a lane is two bfloat16 of the depth.
Layout packed_weights(const Shape& w, size_t tap_axes, bool paired = false);
inline Layout packed_weights(const Conv& conv, size_t tap_axes, bool paired = false) {
  return packed_weights(conv.w, tap_axes, paired);
}

// A tensor as a row for each position. If `paired`, its elements are pairs of channels.
struct Matrix;
Matrix by_positions(const Shape& shape, Format format, bool half, bool paired = false);

}  // namespace kancil
