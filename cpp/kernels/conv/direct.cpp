// Channels-last inference for the layers that do little arithmetic for each byte: 1x1, the first
// layer, and 3x3 depthwise. These start sooner than oneDNN's, and fetch what the next task needs.
#include "simd/direct.h"

#include <cmath>

#include "kernels/conv/conv.h"

namespace kancil {
namespace {

using Tag = dnnl::memory::format_tag;
constexpr int64_t kVector = simd::lanes_of(simd::Isa::avx512);
constexpr int64_t kWholeBlocks = 24;  // positions that fill the registers, at any panel's width
constexpr int64_t kCacheBytes = 256 << 10;  // what may stay in L2 beside the streams

const simd::DirectLoops& loops() { return simd::loops<simd::DirectLoops>(); }

// The result, which is cut into panels of near-equal numbers of vectors of channels.
struct Result {
  explicit Result(const Conv& c)
      : layout(c.y, c.device.compute_type, Format::channels_last),
        channels(c.out_channels),
        vectors(ceil_div(channels, kVector)),
        panels(ceil_div(vectors, simd::kMostPanelVectors)),
        low(c.activation.empty() ? -INFINITY : c.a),
        high(c.activation.empty() ? INFINITY : c.b),
        half(layout.half()),
        biased(c.biased),
        adds(c.adds) {}

  int64_t start(int64_t panel) const { return vectors * panel / panels * kVector; }

  // Channels [first, end) from this position on.
  simd::Finish finish(const Call& call, int64_t position, int64_t first, int64_t end) const {
    const int64_t offset = position * channels + first;
    return {biased ? call.in(2) + first : nullptr,
            adds ? advance(call.in(2 + biased), offset, half) : nullptr,
            advance(call.out(0), offset, half),
            std::min(end, channels) - first,
            channels,
            low,
            high,
            half};
  }

  Layout layout;
  int64_t channels, vectors, panels;
  float low, high;
  bool half, biased, adds;
};

// As simd::Panel reads them. A filter's last axis gives the taps, and its others the depth.
Layout panel_weights(const Conv& c) {
  const Type type = c.device.compute_type;
  const Shape dims = {c.out_channels, product(c.w, 1, c.w.size() - 1), c.w.back()};
  return Layout(c.w, Desc(dims, type, type == Type::bf16 ? Tag::AcB16a2b : Tag::Acb16a));
}

void subsample(const Sliding& s, int64_t batch, int64_t words, const float* x, float* to) {
  parallel_for(batch * s.out[0], s.out[1] * words, [&](int64_t row, int) {
    const int64_t first = (row / s.out[0] * s.in[0] + row % s.out[0] * s.stride[0]) * s.in[1];
    for (int64_t i = 0; i < s.out[1]; ++i)
      std::copy_n(x + (first + i * s.stride[1]) * words, words, to + (row * s.out[1] + i) * words);
  });
}

Kernel pointwise(const Conv& c, const Sliding& s) {
  Result y(c);
  const Layout x(c.x, c.device.compute_type, Format::channels_last), w = panel_weights(c);
  Kernel kernel = c.kernel("kancil:pointwise", x, w, y.layout);
  const int64_t batch = c.batch, positions = batch * product(s.out), threads = c.device.threads;
  const int64_t depth = c.in_channels >> y.half;
  const bool strided = s.in != s.out;
  if (strided) kernel.reserve(positions * depth);

  // A thread keeps to its own panels if the weights are most of the bytes. Otherwise it keeps to
  // its own positions, which the layer before left in its cache.
  const bool by_panels = w.bytes() > 4 * positions * depth + y.layout.bytes() && y.panels > 1;
  // Narrower panels, if that gives each thread as many.
  if (by_panels && y.panels > threads) y.panels = round_up(y.panels, threads);
  const bool heavy = by_panels || w.bytes() > 2 * kCacheBytes;
  const int64_t most = heavy ? std::clamp(kCacheBytes / 4 / depth, kWholeBlocks, 10 * kWholeBlocks)
                             : 2 * kWholeBlocks;
  const int64_t sharers = by_panels ? ceil_div(threads, y.panels) : threads;
  const int64_t chunks =
      std::min(round_up(ceil_div(positions, most), sharers), ceil_div(positions, 6));
  kernel.tasks = chunks * y.panels;
  kernel.run = [=](const Call& call) {
    if (strided) subsample(s, batch, depth, call.in(0), call.temporary(0));
    const float* source = strided ? call.temporary(0) : call.in(0);
    parallel_for(chunks * y.panels, positions / chunks * depth * 4, [&](int64_t task, int) {
      const int64_t chunk = by_panels ? task % chunks : task / y.panels;
      const int64_t panel = by_panels ? task / chunks : task % y.panels;
      const int64_t at = positions * chunk / chunks, count = positions * (chunk + 1) / chunks - at;
      const int64_t first = y.start(panel), end = y.start(panel + 1);
      // The tasks that share the next panel's weights, or the next chunk, each fetch a part.
      const int64_t bytes = by_panels ? 4 * (end - first) * depth / chunks
                            : heavy   ? 4 * (end - first) * depth
                                      : 4 * count * depth / y.panels;
      const float* next =
          heavy ? call.in(1) + end % (y.vectors * kVector) * depth : source + (at + count) * depth;
      const int64_t part = by_panels ? chunk : heavy ? 0 : panel;
      loops().multiply(
          {source + at * depth, call.in(1) + first * depth, count, depth, 1, 0, depth, 1,
           next + part * bytes / 4, bytes, heavy ? end - first : count * y.channels},
          y.finish(call, at, first, end));
    });
  };
  return kernel;
}

// Few channels, read from the plain float32 in which images come. A task copies the lines that a
// stretch of one output row needs, of every channel, into a zero-padded tile.
std::optional<Kernel> first_layer(const Conv& c, const Sliding& s) {
  const Result y(c);
  const int64_t batch = c.batch, channels = c.in_channels, lines = channels * s.kernel[0];
  const int64_t depth = ceil_div(lines, 1 + y.half), chunks = ceil_div(s.out[1], 10 * kWholeBlocks);
  const auto span = [s](int64_t count) { return (count - 1) * s.stride[1] + s.reach(1); };
  const int64_t pitch = round_up(span(ceil_div(s.out[1], chunks)), 2 * kVector) + kVector;
  if (pitch > kCacheBytes / 4 / depth) return std::nullopt;
  Kernel kernel = c.kernel("kancil:first_layer", Layout(c.x), panel_weights(c), y.layout);
  kernel.reserve(depth * pitch * c.device.threads);
  kernel.tasks = batch * s.out[0] * chunks;
  kernel.run = [=, tasks = kernel.tasks](const Call& call) {
    parallel_for(tasks, depth * pitch * y.vectors, [&](int64_t task, int thread) {
      const int64_t row = task / chunks, at = s.out[1] * (task % chunks) / chunks;
      const int64_t count = s.out[1] * (task % chunks + 1) / chunks - at;
      const float* image = call.in(0) + row / s.out[0] * channels * s.in[0] * s.in[1];
      const int64_t top = row % s.out[0] * s.stride[0] - s.before[0];
      const auto line = [&](int64_t i) -> const float* {
        const int64_t h = top + i % s.kernel[0] * s.dilation[0];
        if (i >= lines || h < 0 || h >= s.in[0]) return nullptr;
        return image + (i / s.kernel[0] * s.in[0] + h) * s.in[1];
      };
      float* tile = call.temporary(0) + thread * depth * pitch;
      for (int64_t k = 0; k < depth; ++k) {
        const float* pair[] = {line(k << y.half), line(2 * k + 1)};
        loops().pack(pair, s.in[1], at * s.stride[1] - s.before[1], span(count), y.half,
                     tile + k * pitch);
      }
      for (int64_t panel = 0; panel < y.panels; ++panel)
        loops().multiply(
            {tile, call.in(1) + y.start(panel) * s.kernel[1] * depth, count, s.stride[1],
             s.kernel[1], s.dilation[1], depth, pitch, tile, 0, count * y.channels},
            y.finish(call, row * s.out[1] + at, y.start(panel), y.start(panel + 1)));
    });
  };
  return kernel;
}

Kernel depthwise_3x3(const Conv& c, const Sliding& s) {
  const Result y(c);
  const Layout x(c.x, c.device.compute_type, Format::channels_last);
  const Layout w(c.w, Desc({c.groups, 1, 1, 9}, Type::f32, Tag::Abcd16a));
  Kernel kernel = c.kernel("kancil:depthwise_3x3", x, w, y.layout);
  kernel.tasks = c.batch * s.out[0];
  kernel.run = [=, tasks = kernel.tasks](const Call& call) {
    const int64_t line = s.in[1] * y.channels;
    parallel_for(tasks, 4 * line, [&](int64_t row, int) {
      simd::Rows3 rows{{}, call.in(1), s.in[1], -s.before[1], s.out[1], s.stride[1], line};
      for (int i = 0; i < 3; ++i)
        if (const int64_t h = row % s.out[0] * s.stride[0] - s.before[0] + i; h >= 0 && h < s.in[0])
          rows.x[i] = advance(call.in(0), (row / s.out[0] * s.in[0] + h) * line, y.half);
      loops().depthwise(rows, y.finish(call, row * s.out[1], 0, y.channels));
    });
  };
  return kernel;
}

}  // namespace

std::optional<Kernel> direct_conv(const Conv& c) {
  const Sliding s = c.window.widened(2);
  if (!c.prefers_channels_last() || s.rank() > 2 || c.out_channels < 12) return std::nullopt;
  if (!c.activation.empty() && c.activation != "clip") return std::nullopt;
  if (c.depthwise() && !c.adds && s.kernel == Shape{3, 3} && s.dilation == Shape{1, 1} &&
      s.stride[1] <= 2 && s.before[1] <= 1)
    return depthwise_3x3(c, s);
  if (c.groups > 1 || c.suits_amx()) return std::nullopt;
  if (c.in_channels <= 4) return s.out[1] >= 6 ? first_layer(c, s) : std::nullopt;
  const bool padded = s.before != Shape{0, 0} || s.after(0) > 0 || s.after(1) > 0;
  const bool whole_words = c.device.compute_type == Type::f32 || c.in_channels % 2 == 0;
  if (product(s.kernel) == 1 && !padded && whole_words) return pointwise(c, s);
  return std::nullopt;
}

}  // namespace kancil
