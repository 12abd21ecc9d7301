// A dense 1x1 convolution is a matrix product, with a row for each position of the batch.
#include "kernels/conv/conv.h"
#include "kernels/product/product.h"

namespace kancil {
namespace {

// Keeps the positions that the windows read, in maps with so many 32-bit words at each.
void subsample(const Sliding& s, int64_t maps, int64_t words, const float* x, float* to) {
  parallel_for(maps * s.out[0], s.out[1] * words, [&](int64_t row, int) {
    const int64_t first = (row / s.out[0] * s.in[0] + row % s.out[0] * s.stride[0]) * s.in[1];
    for (int64_t i = 0; i < s.out[1]; ++i)
      std::copy_n(x + (first + i * s.stride[1]) * words, words, to + (row * s.out[1] + i) * words);
  });
}

// With `sums`, the weights' gradient is followed by the bias's.
Kernel make(const Conv& c, bool paired, bool sums = false) {
  const Layout w = packed_weights(c, 0, paired);
  Kernel kernel =
      c.kernel("kancil:pointwise", c.stored(c.x, c.x_format), w, c.stored(c.y, c.y_format));
  if (sums) kernel.outputs.emplace_back(Shape{c.out_channels});
  const int64_t positions = c.batch * product(c.window.out);
  const int64_t in = c.in_channels >> paired, out = c.out_channels;
  Shape read = c.y;  // the part of x
  read[1] = c.in_channels;
  const Matrix x = by_positions(read, c.x_format, c.half(), paired),
               y = by_positions(c.y, c.y_format, c.half()), filters = Matrix::packed(in);
  ProductProblem problem =
      c.direction == Direction::forward ? ProductProblem{positions, out, in, x, filters, y}
      : c.direction == Direction::data ? ProductProblem{positions, in, out, y, filters.turned(), x}
                                       : ProductProblem{in, out, positions, x.turned(), y, filters};
  problem.paired = paired, problem.sums_columns = sums;
  const bool strided = c.window.in != c.window.out;
  const Planes view = planes(c.x, c.x_format);
  const int64_t maps = view.batch * view.blocks, words = view.lanes >> c.half();
  const size_t subsampled = kernel.reserve(strided ? positions * view.blocks * words : 0);
  const auto multiply = plan_product(problem, c.problem, kernel);
  kernel.run = [=, s = c.window.widened(2), biased = c.biased, result = kernel.outputs[0],
                gives_weights = c.direction == Direction::weights](const Call& call) {
    if (strided) subsample(s, maps, words, call.in(0), call.temporary(subsampled));
    if (gives_weights && result.padded()) zero_bytes(call.out(0), result.bytes());
    multiply(call, {strided ? call.temporary(subsampled) : call.in(0), call.in(1), call.out(0),
                    biased ? call.in(2) : nullptr, nullptr, sums ? call.out(1) : nullptr});
    if (!gives_weights) result.clear_padding(call.out(0));
  };
  return kernel;
}

const Family kParameters("pointwise_backward_parameters", 2, [](const Problem& p) {
  return make(Conv(p, Direction::weights), false, true);
});

}  // namespace

Matrix by_positions(const Shape& shape, Format format, bool half, bool paired) {
  const auto [batch, blocks, positions, lanes] = planes(shape, format);
  if (blocks == 1) return {{lanes >> paired}, {1}, half && !paired};
  return {{lanes, positions, blocks * positions * lanes}, {1, lanes, positions * lanes}, half};
}

std::optional<Offer> pointwise_conv(const Conv& c) {
  const Sliding s = c.window.widened(2);
  if (c.groups > 1 || c.suits_amx() || product(s.kernel) > 1) return std::nullopt;
  for (size_t i = 0; i < s.rank(); ++i)
    if (s.before[i] != 0 || s.after(i) > 0) return std::nullopt;
  const bool paired = c.half() && c.prefers_channels_last() && c.in_channels % 2 == 0;
  const bool widens = c.half() && !paired;
  const bool whole_words = !c.half() || planes(c.x, c.x_format).lanes % 2 == 0;
  if (s.in != s.out && (c.direction == Direction::data || s.rank() > 2 || !whole_words))
    return std::nullopt;

  const int64_t lanes = machine().lanes;
  const double positions = c.batch * product(s.out);
  const double weights = c.direction == Direction::data
                             ? round_up(c.in_channels, lanes) * c.out_channels
                             : c.in_channels * round_up(c.out_channels, lanes);
  const double each = widens ? 1.05 : c.product_cost();
  // Widened weights are twice the bytes of oneDNN's, which tells when few positions use them.
  const double uses =
      widens ? each * positions + 4.5 * kWeightFetch
             : each * std::max(positions / (paired ? machine().bf16_speed : 1), kWeightFetch);
  // Inference on AVX-512 was timed as the faster even with this copy.
  const bool copies = s.in != s.out && !c.prefers_channels_last();
  return Offer{weights * uses + copies * machine().reorder_cost(positions * c.in_channels),
               c.stored(c.x, c.x_format), c.stored(c.y, c.y_format), c.own_form(),
               [&c, paired] { return make(c, paired); }};
}

}  // namespace kancil
