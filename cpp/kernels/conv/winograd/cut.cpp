#include "kernels/conv/winograd/cut.h"

#include <algorithm>
#include <bit>

namespace kancil::winograd {
namespace {

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

}  // namespace

Cut::Cut(const Sliding& window, size_t axis, bool transposed, int64_t side, int64_t taps)
    : side(side),
      taps(taps),
      kernel(window.kernel[axis]),
      stride(window.stride[axis]),
      dilation(window.dilation[axis]),
      in_(window.in[axis]),
      out_(window.out[axis]),
      before_(window.before[axis]),
      origins_(out_),
      transposed_(transposed) {
  if (!transposed) {
    // A NaN that no window reads must not reach a tile. All windows may end inside the padding.
    in_ = std::clamp<int64_t>(in_ + window.after(axis), 0, in_);
    targets = {0};
    for (int64_t phase = 0; phase < std::min(stride, kernel); ++phase)
      for (int64_t k = phase; k < kernel; k += stride * taps)
        sources.push_back(k * dilation - before_);
    return;
  }
  // Phases that start where a window does need the fewest taps, but may need one more tile.
  const auto work = [&] { return tiles() * (products() + points() * sources.size()); };
  place_targets(-(before_ % stride + stride) % stride);
  const Cut aligned = *this;
  const auto aligned_work = work();
  place_targets(0);
  if (aligned_work < work()) *this = aligned;
}

void Cut::place_targets(int64_t first) {
  sources.clear(), targets.clear();
  for (int64_t phase = 0; phase < stride; ++phase) targets.push_back(first + phase);
  const int64_t last = floor_div(targets.back() + before_, stride);
  for (int64_t start = -floor_div((kernel - 1) * dilation - first - before_, stride); start <= last;
       start += dilation * taps)
    sources.push_back(start);
  origins_ = ceil_div(in_ - first, stride);
}

int64_t Cut::tap(int64_t source, int64_t target, int64_t i) const {
  const int64_t step = stride * dilation * i;
  const int64_t k = (before_ + (transposed_ ? target - stride * source - step : source + step));
  return k >= 0 && k / dilation < kernel ? k / dilation : -1;
}

unsigned Cut::live(int64_t source, int64_t target) const {
  unsigned bits = 0;
  for (int64_t i = 0; i < taps; ++i)
    if (tap(source, target, i) >= 0) bits = (1u << points()) - 1;
  if (tap(source, target, 0) < 0 && points() % 2 == 0) bits &= ~1u;
  if (tap(source, target, taps - 1) < 0) bits &= ~(1u << (points() - 1));
  return bits;
}

int64_t Cut::products() const {
  int64_t count = 0;
  for (int64_t source : sources)
    for (int64_t target : targets) count += std::popcount(live(source, target));
  return count;
}

int64_t Cut::tiles() const {
  const int64_t group = side * dilation;
  return origins_ / group * dilation + std::min(dilation, origins_ % group);
}

simd::TiledAxis Cut::tiled(bool source, int64_t memory_stride) const {
  const bool of_x = source != transposed_;
  return {of_x ? in_ : out_, memory_stride, tiles(), side, dilation, of_x ? stride : 1};
}

}  // namespace kancil::winograd
