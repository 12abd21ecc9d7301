// 3x3 depthwise inference on AVX-512, whose registers hold the whole filter. A task is a
// channels-last row.
#include "simd/depthwise_3x3.h"

#include "kernels/conv/conv.h"

namespace kancil {
namespace {

Kernel make(const Conv& c, const Sliding& s, const Layout& x, const Layout& y) {
  Kernel kernel = c.kernel("kancil:depthwise_3x3", x, packed_weights(c, s.rank()), y);
  const Finish finish(c, kernel);
  kernel.tasks = c.batch * s.out[0];
  kernel.run = [=, tasks = kernel.tasks, channels = c.groups, half = c.half(),
                biased = c.biased](const Call& call) {
    const int64_t line = s.in[1] * channels, count = s.out[1] * channels;
    parallel_for(tasks, 4 * line, [&](int64_t row, int) {
      simd::Row3x3 r{{},
                     call.in(1),
                     biased ? call.in(2) : nullptr,
                     advance(call.out(0), row * count, half),
                     channels,
                     s.in[1],
                     -s.before[1],
                     s.out[1],
                     s.stride[1],
                     finish.low,
                     finish.high,
                     half};
      for (int i = 0; i < 3; ++i)
        if (const int64_t h = row % s.out[0] * s.stride[0] - s.before[0] + i; h >= 0 && h < s.in[0])
          r.x[i] = advance(call.in(0), (row / s.out[0] * s.in[0] + h) * line, half);
      simd::loops<simd::Depthwise3x3Loops>().convolve(r);
      if (finish.interpreted) (*finish.interpreted)(call, row* count, count);
    });
  };
  return kernel;
}

}  // namespace

std::optional<Offer> depthwise_3x3_conv(const Conv& c) {
  const Sliding& s = c.window;
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(c.problem);
  if (!c.prefers_channels_last() || !c.depthwise() || c.groups < 12 || (simple && simple->addend) ||
      s.kernel != Shape{3, 3} || s.dilation != Shape{1, 1} || s.stride[1] > 2 || s.before[1] > 1)
    return std::nullopt;
  const Layout x = c.stored(c.x, Format::channels_last), y = c.stored(c.y, Format::channels_last);
  return Offer{depthwise_cost(c, 0.6), x, y, c.own_form(),
               [=, &c] { return make(c, c.window, x, y); }};
}

}  // namespace kancil
