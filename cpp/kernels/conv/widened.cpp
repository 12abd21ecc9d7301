// 1x1 convolution of bfloat16 tensors as float32 products, for CPUs where those are the faster.
// A task widens a tile of positions into its cache, and rounds the result as it stores it.
#include "kernels/conv/conv.h"
#include "simd/product.h"

namespace kancil {
namespace {

constexpr int64_t kLanes = simd::lanes_of(simd::Isa::avx512);
constexpr int64_t kPanel = simd::panel_of(simd::Isa::avx512);
constexpr int64_t kRows = 96, kMostChannels = 4096;
constexpr int64_t kSide = 3 * kPanel;  // of a task's part of the weights' gradient

const simd::ProductLoops& loops() { return simd::loops<simd::ProductLoops>(); }

// A tensor in blocks of channels, seen as a row of channels for each position of the batch.
struct Rows {
  int64_t positions, channels;

  // Calls move(the tile's offset, the tensor's offset, strip) for each sample's part of a tile.
  void each(int64_t row, int64_t rows, int64_t first, int64_t width, auto move) const {
    for (int64_t done = 0, count; done < rows; done += count) {
      const int64_t sample = (row + done) / positions, at = (row + done) % positions;
      count = std::min(rows - done, positions - at);
      move(done * pitch_of(width),
           (sample * round_up(channels, kLanes) + first) * positions + at * kLanes,
           simd::Strip{count, width, positions * kLanes, pitch_of(width)});
    }
  }

  void widen(const void* data, int64_t row, int64_t rows, int64_t first, int64_t width,
             float* tile) const {
    each(row, rows, first, width, [&](int64_t cell, int64_t at, const simd::Strip& strip) {
      loops().widen(advance(data, at, true), strip, tile + cell);
    });
  }
};

// The output, or the input's gradient.
void plan_product(const Conv& c, Rows from, Rows to, Kernel& kernel) {
  const int64_t total = c.batch * from.positions, threads = c.device.threads;
  const int64_t depth = from.channels, panels = ceil_div(to.channels, kPanel);
  const int64_t chunks =
      std::min(round_up(ceil_div(total, kRows), threads), ceil_div(total, kRows / 4));
  const int64_t parts = std::min(panels, ceil_div(threads, chunks));
  const int64_t size = kRows * (pitch_of(depth) + pitch_of(kPanel));
  kernel.reserve(threads * size);
  kernel.tasks = chunks * parts;
  kernel.run = [=, biased = c.biased](const Call& call) {
    parallel_for(chunks * parts, kSerialWork, [&](int64_t task, int thread) {
      const int64_t chunk = task / parts, part = task % parts;
      const int64_t row = total * chunk / chunks, rows = total * (chunk + 1) / chunks - row;
      float *tile = call.temporary(0) + thread * size, *sums = tile + kRows * pitch_of(depth);
      from.widen(call.in(0), row, rows, 0, depth, tile);
      for (int64_t i = panels * part / parts; i < panels * (part + 1) / parts; ++i) {
        const int64_t first = i * kPanel, width = std::min(kPanel, to.channels - first);
        const float* w = call.in(1) + first * depth;
        loops().multiply({tile, w, sums, rows, round_up(width, kLanes), depth, pitch_of(depth), 1,
                          kPanel, pitch_of(width), false, w + kPanel * depth,
                          i + 1 < panels ? kPanel * depth : 0});
        to.each(row, rows, first, width, [&](int64_t cell, int64_t at, const simd::Strip& strip) {
          loops().narrow(sums + cell, biased ? call.in(2) + first : nullptr, strip,
                         advance(call.out(0), at, true));
        });
      }
    });
  };
}

// Each share of the positions sums into its own copy of the gradient.
void plan_gradient(const Conv& c, Rows x, Rows dy, Kernel& kernel) {
  const int64_t total = c.batch * x.positions, threads = c.device.threads, count = product(c.w);
  const int64_t across = ceil_div(x.channels, kSide), parts = across * ceil_div(dy.channels, kSide);
  const int64_t shares = std::min({ceil_div(total, kRows), threads, ceil_div(8 * threads, parts)});
  const int64_t size = kRows * pitch_of(kSide);
  kernel.reserve(threads * 2 * size);
  const size_t copies = kernel.reserve(shares > 1 ? shares * count : 0);
  kernel.tasks = shares * parts;
  kernel.run = [=](const Call& call) {
    float* sums = shares > 1 ? call.temporary(copies) : call.out(0);
    parallel_for(shares * parts, kSerialWork, [&](int64_t task, int thread) {
      const int64_t share = task / parts, out = task % parts / across * kSide;
      const int64_t in = task % across * kSide, n = std::min(kSide, x.channels - in);
      const int64_t m = std::min(kSide, dy.channels - out);
      const int64_t begin = total * share / shares, end = total * (share + 1) / shares;
      float *left = call.temporary(0) + thread * 2 * size, *right = left + size;
      for (int64_t row = begin; row < end; row += kRows) {
        const int64_t rows = std::min(kRows, end - row);
        dy.widen(call.in(1), row, rows, out, m, left);
        x.widen(call.in(0), row, rows, in, n, right);
        loops().multiply({left, right, sums + share * count + out * x.channels + in, m, n, rows, 1,
                          pitch_of(m), pitch_of(n), x.channels, row > begin});
      }
    });
    if (shares > 1) sum_parts(call.out(0), sums, shares, count);
  };
}

// In panels of the result's channels, or plain for the gradient.
Layout weights(const Conv& c) {
  if (c.direction == Direction::weights) return Layout(c.w);
  const auto panels = [](int64_t columns, int64_t depth) {
    return Desc({columns, depth, 1}, Type::f32, dnnl::memory::format_tag::Acb64a);
  };
  return Layout(c.w, c.direction == Direction::forward
                         ? panels(c.out_channels, c.in_channels)
                         : panels(c.in_channels, c.out_channels).permute_axes({1, 0, 2}));
}

}  // namespace

std::optional<Kernel> widened_conv(const Conv& c) {
  const Sliding& s = c.window;
  const auto [fewest, most] = std::minmax(c.in_channels, c.out_channels);
  if (c.device.compute_type != Type::bf16 || c.suits_amx() || machine().bf16_speed >= 1 ||
      c.fused() || c.own_format() != Format::blocked16 || c.groups > 1 || fewest < kLanes ||
      most > kMostChannels || product(s.kernel) > 1 || product(s.stride) > 1 || s.in != s.out ||
      s.before != Shape(s.rank()))
    return std::nullopt;
  // With few positions, the time goes to reading the weights, and bfloat16 ones are half the size.
  if (c.batch * product(s.in) < kRows / 2) return std::nullopt;
  Kernel kernel = c.kernel("kancil:widened", Layout(c.x, Type::bf16, Format::blocked16), weights(c),
                           Layout(c.y, Type::bf16, Format::blocked16));
  const Rows x{product(s.in), c.in_channels}, y{product(s.in), c.out_channels};
  if (c.direction == Direction::forward) plan_product(c, x, y, kernel);
  if (c.direction == Direction::data) plan_product(c, y, x, kernel);
  if (c.direction == Direction::weights) plan_gradient(c, x, y, kernel);
  return kernel;
}

}  // namespace kancil
