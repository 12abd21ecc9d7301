// A convolution whose windows tile the image is a matrix product, with a row for each window.
#include "kernels/conv/conv.h"
#include "kernels/product/product.h"
#include "simd/product.h"

namespace kancil {
namespace {

// Copies the windows of a plain image into rows. Those of a channels-last one lie as two strides
// describe them.
void gather(const Sliding& s, int64_t batch, int64_t channels, const float* x, float* rows) {
  const int64_t lines = channels * s.kernel[0], width = s.kernel[1], depth = lines * width;
  parallel_for(batch * s.out[0], s.out[1] * depth, [&](int64_t band, int) {
    for (int64_t i = 0; i < lines; ++i) {
      const int64_t plane = band / s.out[0] * channels + i / s.kernel[0];
      const int64_t row = plane * s.in[0] + band % s.out[0] * s.kernel[0] + i % s.kernel[0];
      simd::loops<simd::ProductLoops>().pack(
          {x + row * s.in[1], s.out[1], width, width, machine().lanes,
           rows + band * s.out[1] * depth + i * width, depth, machine().lanes});
    }
  });
}

// A sum over samples in blocks would not keep step with one over lines of windows.
Format map_format(const Conv& c, bool plain) { return plain ? c.y_format : Format::channels_last; }

Kernel make(const Conv& c, const Sliding& s, bool plain) {
  const Format format = plain ? Format::plain : Format::channels_last;
  Kernel kernel =
      c.kernel("kancil:patches", c.stored(c.x, format),
               packed_weights(c, plain ? 0 : c.window.rank()), c.stored(c.y, map_format(c, plain)));
  const int64_t batch = c.batch, channels = c.in_channels, out = c.out_channels;
  const int64_t windows = batch * product(s.out), depth = channels * product(s.kernel);
  const int64_t width = channels * s.kernel[1], line = channels * s.in[1];
  const Matrix y = by_positions(c.y, map_format(c, plain), false), filters = Matrix::packed(depth);
  Matrix x{{depth}, {1}};
  if (!plain) x = {{width, s.out[1], s.kernel[0] * line}, {1, width, line}};
  const size_t gathered = kernel.reserve(plain ? windows * depth : 0);
  const auto multiply = plan_product(
      c.direction == Direction::forward ? ProductProblem{windows, out, depth, x, filters, y}
      : c.direction == Direction::data
          ? ProductProblem{windows, depth, out, y, filters.turned(), x}
          : ProductProblem{depth, out, windows, x.turned(), y, filters},
      c.problem, kernel);
  kernel.run = [=, biased = c.biased, result = kernel.outputs[0],
                gives_weights = c.direction == Direction::weights](const Call& call) {
    if (plain) gather(s, batch, channels, call.in(0), call.temporary(gathered));
    if (gives_weights && result.padded()) zero_bytes(call.out(0), result.bytes());
    multiply(call, {plain ? call.temporary(gathered) : call.in(0), call.in(1), call.out(0),
                    biased ? call.in(2) : nullptr});
    if (!gives_weights) result.clear_padding(call.out(0));
  };
  return kernel;
}

}  // namespace

std::optional<Offer> patches_conv(const Conv& c) {
  const Sliding s = c.window.widened(2);
  const int64_t lanes = machine().lanes, depth = c.in_channels * product(s.kernel);
  if (c.groups > 1 || c.half() || s.rank() > 2 || product(s.kernel) == 1) return std::nullopt;
  for (size_t i : {0, 1})
    if (s.stride[i] != s.kernel[i] || s.dilation[i] > 1 || s.before[i] != 0 || s.after(i) != 0)
      return std::nullopt;
  const bool data = c.direction == Direction::data;
  // Lines of whole vectors keep the product's vectors whole. Many filters repay a copy.
  const bool plain =
      !data && c.problem.inputs[0].plain() && s.kernel[1] % lanes == 0 && c.out_channels >= 64;
  if (!plain && c.in_channels * s.kernel[1] % lanes) return std::nullopt;
  const double windows = c.batch * product(s.out);
  const double weights = depth * (data ? c.out_channels : round_up(c.out_channels, lanes));
  // Timed as ahead of the others on AVX2. Elsewhere it is no dearer than the general kernel.
  const double each = machine().isa == simd::Isa::avx512 ? std::min(c.product_cost(), 1.15) : 1.05;
  return Offer{each * weights * std::max(windows, kWeightFetch),
               c.stored(c.x, plain ? Format::plain : Format::channels_last),
               c.stored(c.y, map_format(c, plain)), c.own_form(),
               [&c, s, plain] { return make(c, s, plain); }};
}

}  // namespace kancil
