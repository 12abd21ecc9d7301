#include "kernels/conv/stencil.h"

#include <numeric>
#include <ranges>
#include <utility>

namespace kancil {
namespace {

constexpr int64_t kLongestRow = 480;  // positions; a longer one is cut
constexpr int64_t kBand = 1024;       // positions
constexpr double kMostListed = 1 << 21;

// One spatial axis, from the source to the target. Those are x and y, or if `transposed` y and x.
struct Reach {
  int64_t source, target, taps, stride, dilation, before;
  bool transposed;

  Reach(const Sliding& s, size_t i, bool transposed)
      : source(transposed ? s.out[i] : s.in[i]),
        target(transposed ? s.in[i] : s.out[i]),
        taps(s.kernel[i]),
        stride(s.stride[i]),
        dilation(s.dilation[i]),
        before(s.before[i]),
        transposed(transposed) {}

  struct Read {
    int64_t cell, tap;
  };

  // What a cell of the target reads, padding included, from the lowest cell up.
  std::vector<Read> reads(int64_t at) const {
    std::vector<Read> all;
    for (int64_t k = 0; k < taps; ++k) {
      const int64_t back = at + before - (taps - 1 - k) * dilation;
      if (!transposed)
        all.push_back({at * stride + k * dilation - before, k});
      else if (back % stride == 0)
        all.push_back({back / stride, taps - 1 - k});
    }
    return all;
  }
};

// Without last axes of one cell, which would leave each row a single position.
Sliding trimmed(Sliding s) {
  while (s.rank() > 1 && s.in.back() * s.out.back() * s.kernel.back() == 1 && s.before.back() == 0)
    for (Shape* sizes : {&s.in, &s.out, &s.kernel, &s.stride, &s.dilation, &s.before})
      sizes->pop_back();
  return s;
}

// The longest lines into which each of these numbers of taps divides.
int line_taps(int64_t fewest, int64_t most) {
  return *std::ranges::find_if(simd::kLineTaps, [=](int64_t taps) {
    return ceil_div(fewest, taps) * (taps - 1) <= fewest &&
           ceil_div(most, taps) * (taps - 1) <= most && (taps <= most + 1 || taps == 2);
  });
}

}  // namespace

// Each row that meets the padding, or a stride, in a way of its own lists all its taps.
bool StencilPlan::fits(const Sliding& s) {
  double listed = product(s.kernel);
  for (size_t i = 0; i < s.rank(); ++i) {
    const int64_t ways = std::min(s.reach(i) + s.stride[i], std::max(s.in[i], s.out[i]));
    listed *= i + 1 < s.rank() ? ways : ceil_div(ways, kLongestRow);
  }
  return s.rank() <= 3 && listed <= kMostListed;
}

StencilPlan::StencilPlan(const Conv& c)
    : source{planes(c.x, c.x_format)},
      target{planes(c.y, c.y_format)},
      channels(std::min(source.view.blocks * source.view.lanes,
                        target.view.blocks * target.view.lanes)) {
  const bool transposed = c.direction == Direction::data;
  if (transposed) std::swap(source, target);
  const Sliding s = trimmed(c.window).widened(3);
  const Reach depth(s, 0, transposed), height(s, 1, transposed), width(s, 2, transposed);

  // Positions that are `gap` apart read columns that are `unit` apart, at a small stride. Where
  // that would leave rows too short, or the stride too long, each tap is a line of its own.
  const int64_t common = std::gcd(width.stride, width.dilation), spread = width.dilation / common;
  const int64_t phases = transposed ? width.stride : 1,
                tap_step = phases / (transposed ? common : 1);
  int64_t gap = phases * spread, unit = transposed ? spread : width.dilation;
  int64_t stride = transposed ? 1 : width.stride / common;
  const bool lone = stride > 2 || (spread > 1 && width.target < 4 * gap);
  if (lone) gap = phases, unit = transposed ? 1 : width.stride, stride = 1;
  const int taps = lone ? 2 : line_taps(width.taps / tap_step, ceil_div(width.taps, tap_step));
  const int64_t lanes = source.view.lanes, vector = machine().lanes;
  stencil = {nullptr,
             unit * lanes,
             gap * target.view.lanes,
             (transposed ? -tap_step : 1) * vector,
             taps,
             int(stride),
             c.half()};

  std::map<Shape, int32_t> known;  // rows that meet the padding alike share their lines
  int64_t positions = 0;
  const auto add_row = [&](int64_t d, int64_t h, int64_t w, int64_t count) {
    const auto across = width.reads(w);
    const int64_t pieces = lone ? across.size() : ceil_div(across.size(), taps);
    simd::StencilRow row{0, ((d * height.target + h) * width.target + w) * target.view.lanes,
                         int32_t(count), int32_t(lines.size()), 0};
    Shape key;
    // From the last line back, so that the row's source is where it reads new memory.
    for (const auto& a : depth.reads(d) | std::views::reverse)
      for (const auto& b : height.reads(h) | std::views::reverse) {
        if (a.cell < 0 || a.cell >= depth.source || b.cell < 0 || b.cell >= height.source) continue;
        for (int64_t piece = 0; piece < pieces; ++piece) {
          const int64_t k = across.size() * piece / pieces,
                        used = across.size() * (piece + 1) / pieces - k;
          const auto [cell, tap] = across[k];
          const auto columns_before = [&](int64_t limit) -> int32_t {
            return std::min(ceil_div(std::max<int64_t>(limit - cell, 0), unit),
                            (count - 1) * stride + used);
          };
          const int32_t first = columns_before(0), end = columns_before(width.source);
          if (first == end) continue;
          const int64_t at = ((a.cell * height.source + b.cell) * width.source + cell) * lanes;
          if (row.lines++ == 0) row.source = at;
          lines.push_back({at - row.source,
                           ((a.tap * height.taps + b.tap) * width.taps + tap) * vector,
                           int32_t(used), first, end});
          key.insert(key.end(), {lines.back().source, lines.back().weight, used, first, end});
        }
      }
    const auto [found, fresh] = known.emplace(key, row.line);
    if (!fresh) lines.resize(std::exchange(row.line, found->second));
    rows.push_back(row);
  };
  for (int64_t d = 0; d < depth.target; ++d)
    for (int64_t h = 0; h < height.target; ++h)
      for (int64_t start = 0; start < width.target; start += kLongestRow * gap) {
        const int64_t end = std::min(start + kLongestRow * gap, width.target);
        if (positions >= kBand) bands.push_back(rows.size()), positions = 0;
        for (int64_t w = start; w < std::min(start + gap, end); ++w)
          add_row(d, h, w, ceil_div(end - w, gap));
        positions += end - start;
      }
  bands.push_back(rows.size());
  rows.push_back({0, target.view.positions * target.view.lanes, 0, 0, 0});
  stencil.lines = lines.data();
}

}  // namespace kancil
