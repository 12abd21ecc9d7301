// Depthwise convolution with any kernel, stride and dilation. A task copies a box of one vector of
// channels into a zero-padded tile, so the loops over it have no edge cases.
#include "simd/depthwise.h"

#include <array>

#include "kernels/chain.h"
#include "kernels/conv/conv.h"

namespace kancil {
namespace {

using Triple = std::array<int64_t, 3>;
constexpr int64_t kTileBytes = 32 << 10, kMostTileBytes = 4 << 20;

int64_t volume(const Triple& t) { return t[0] * t[1] * t[2]; }
int64_t floor_div(int64_t a, int64_t b) { return a >= 0 ? a / b : -ceil_div(-a, b); }

// A tensor as vectors of channels.
struct Volume {
  Planes view;
  Triple size;
  int64_t channels;
  bool half;

  // The elements from `corner` on, every `gap` positions.
  std::pair<int64_t, simd::Box> box(int64_t n, int64_t channel, int width, Triple corner,
                                    Triple count, Triple gap) const {
    const Triple step = {size[1] * size[2] * view.lanes, size[2] * view.lanes, view.lanes};
    int64_t offset = (n * view.blocks + channel / view.lanes) * view.positions * view.lanes +
                     channel % view.lanes;
    simd::Box result{{}, {}, static_cast<int>(std::min<int64_t>(width, channels - channel)), half};
    for (int i = 0; i < 3; ++i) {
      offset += corner[i] * step[i];
      result.size[i] = count[i];
      result.step[i] = gap[i] * step[i];
    }
    return {offset, result};
  }
};

// A walk over part of the target: its position first + i * gap reads the source at
// i * stride + shift, for each tap's shift. A strided input gradient has one for each remainder.
struct Phase {
  Triple first, count;
  std::vector<Triple> shifts = {};
  Shape weights = {}, offsets = {};
};

struct Plan {
  Volume source, target;
  Triple stride, gap, low, box = {}, tile = {}, boxes = {};
  std::vector<Phase> phases;
  int width;
  int64_t taps, vectors;

  explicit Plan(const Conv& c, const Layout& x, const Layout& y, Format format);

  // Fills the tile for one box, then calls body(stencil, offset in the target, its box) per phase.
  template <class Body>
  void visit(const void* from, float* cells, int64_t n, int64_t vector, int64_t index,
             Body body) const {
    const Triple at = {index / boxes[2] / boxes[1], index / boxes[2] % boxes[1], index % boxes[2]};
    Triple corner, count, margin, start;
    for (int i = 0; i < 3; ++i) {
      const int64_t origin = at[i] * box[i] * stride[i] + low[i];
      corner[i] = std::clamp<int64_t>(origin, 0, source.size[i]);
      count[i] = std::clamp<int64_t>(origin + tile[i], 0, source.size[i]) - corner[i];
      margin[i] = corner[i] - origin;
    }
    const auto [offset, part] = source.box(n, vector * width, width, corner, count, {1, 1, 1});
    simd::loops<simd::DepthwiseLoops>().fill(advance(from, offset, source.half), part, cells,
                                             tile.data(), margin.data());
    for (const Phase& phase : phases) {
      for (int i = 0; i < 3; ++i) {
        start[i] = phase.first[i] + at[i] * box[i] * gap[i];
        count[i] = std::clamp<int64_t>(phase.count[i] - at[i] * box[i], 0, box[i]);
      }
      if (volume(count) == 0) continue;
      const auto [to, region] = target.box(n, vector * width, width, start, count, gap);
      body(simd::Stencil{cells,
                         {stride[0] * tile[1] * tile[2] * width, stride[1] * tile[2] * width,
                          stride[2] * width},
                         phase.offsets.data(),
                         phase.weights.data(),
                         std::ssize(phase.offsets)},
           to, region);
    }
  }
};

Plan::Plan(const Conv& c, const Layout& x, const Layout& y, Format format)
    : width(machine().lanes), taps(product(c.window.kernel)) {
  const Sliding s = c.window.widened(3);
  const auto triple = [](const Shape& v) { return Triple{v[0], v[1], v[2]}; };
  const int64_t channels = x.stored() / c.batch / product(s.in);
  source = {planes(c.x, format), triple(s.in), channels, x.half()};
  target = {planes(c.y, format), triple(s.out), channels, y.half()};
  vectors = ceil_div(channels, width);
  stride = triple(s.stride);
  gap = {1, 1, 1};
  const bool transposed = c.direction == Direction::data;
  if (transposed) {
    std::swap(source, target);
    std::swap(stride, gap);
  }

  low.fill(INT64_MAX);
  Triple high = {INT64_MIN, INT64_MIN, INT64_MIN}, most = {};
  for (int64_t index = 0; index < volume(gap); ++index) {
    Phase phase{{index / gap[2] / gap[1], index / gap[2] % gap[1], index % gap[2]}, {}};
    for (int i = 0; i < 3; ++i) {
      phase.count[i] = ceil_div(target.size[i] - phase.first[i], gap[i]);
      most[i] = std::max(most[i], phase.count[i]);
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      Triple shift;
      bool lands = true;
      for (int i = 0; i < 3; ++i) {
        shift[i] = tap / product(s.kernel, i + 1) % s.kernel[i] * s.dilation[i] - s.before[i];
        if (!transposed) continue;
        lands &= (phase.first[i] - shift[i]) % gap[i] == 0;
        shift[i] = floor_div(phase.first[i] - shift[i], gap[i]);
      }
      if (!lands) continue;
      phase.shifts.push_back(shift);
      phase.weights.push_back(tap * width);
      for (int i = 0; i < 3; ++i) {
        low[i] = std::min(low[i], shift[i]);
        high[i] = std::max(high[i], shift[i]);
      }
    }
    phases.push_back(std::move(phase));
  }

  // Halve the box, outer axes first, while the tile is large and the box outweighs its margin.
  box = most;
  const auto measure = [&] {
    for (int i = 0; i < 3; ++i) {
      tile[i] = (box[i] - 1) * stride[i] + high[i] - low[i] + 1;
      boxes[i] = ceil_div(most[i], box[i]);
    }
    return 4.0 * width * tile[0] * tile[1] * tile[2];
  };
  for (int i = 0; i < 3; ++i)
    while (measure() > kTileBytes && box[i] > 1 && box[i] * stride[i] > 4 * (high[i] - low[i]) &&
           (i < 2 || box[i] > 128))
      box[i] = ceil_div(box[i], 2);
  if (measure() > kMostTileBytes) phases.clear();
  for (Phase& phase : phases)
    for (const Triple& shift : phase.shifts)
      phase.offsets.push_back(
          (((shift[0] - low[0]) * tile[1] + shift[1] - low[1]) * tile[2] + shift[2] - low[2]) *
          width);
}

std::optional<Kernel> make(const Conv& c, bool both) {
  if (!c.depthwise() || c.fused()) return std::nullopt;
  if (c.window.rank() > 3 || std::ranges::max(c.window.stride) > 16) return std::nullopt;
  const Format format = c.own_format();
  const Layout x(c.x, c.device.compute_type, format), y(c.y, c.device.compute_type, format);
  const Plan plan(c, x, y, format);
  if (plan.phases.empty()) return std::nullopt;

  // Weights are float32 (vector, tap, lane), whatever the precision.
  using Tag = dnnl::memory::format_tag;
  const Tag tag = plan.width == 16 ? Tag::Abcd16a : plan.width == 8 ? Tag::Abcd8a : Tag::Abcd4a;
  const Layout w(c.w, Desc({c.groups, 1, 1, plan.taps}, Type::f32, tag));
  Kernel kernel = c.kernel("kancil:depthwise", x, w, y);
  const int64_t cells = volume(plan.tile) * plan.width, boxes = volume(plan.boxes);
  const int64_t filter = plan.taps * plan.width, used = ceil_div(c.groups, plan.width),
                batch = c.batch;
  kernel.reserve(cells * c.device.threads);
  const auto& loops = simd::loops<simd::DepthwiseLoops>();

  const int threads = c.device.threads;
  kernel.slices = std::min(slices_of(x, threads), slices_of(y, threads));

  // Each of these two takes one vector of channels through boxes [first, end) of the batch.
  if (c.direction != Direction::weights && !both) {
    const auto convolve = [=, &loops, biased = c.biased, channels = c.groups](
                              const Call& call, int64_t vector, int64_t first, int64_t end,
                              int thread) {
      float bias[16] = {};
      if (const int64_t channel = vector * plan.width; biased)
        std::copy_n(call.in(2) + channel, std::min<int64_t>(plan.width, channels - channel), bias);
      for (int64_t i = first; i < end; ++i)
        plan.visit(call.in(0), call.temporary(0) + thread * cells, i / boxes, vector, i % boxes,
                   [&](const simd::Stencil& stencil, int64_t to, const simd::Box& box) {
                     loops.convolve(stencil, call.in(1) + vector * filter, bias,
                                    advance(call.out(0), to, box.half), box);
                   });
    };
    kernel.run = [=, result = kernel.outputs[0]](const Call& call) {
      parallel_for(batch * used * boxes, cells * 4, [&](int64_t task, int thread) {
        const int64_t i = task / boxes / used * boxes + task % boxes;
        convolve(call, task / boxes % used, i, i + 1, thread);
      });
      if (used < plan.vectors) result.clear_padding(call.out(0));
    };
    kernel.run_slice = [=](const Call& call, Slice slice) {
      convolve(call, slice.index, 0, batch * boxes, slice.thread);
    };
    return kernel;
  }
  const auto correlate = [=, &loops](const Call& call, int64_t vector, int64_t first, int64_t end,
                                     int thread, float* sums) {
    std::fill_n(sums, filter, 0.f);
    for (int64_t i = first; i < end; ++i)
      plan.visit(call.in(0), call.temporary(0) + thread * cells, i / boxes, vector, i % boxes,
                 [&](const simd::Stencil& stencil, int64_t at, const simd::Box& box) {
                   if (stencil.taps)
                     loops.correlate(stencil, sums, advance(call.in(1 + both), at, box.half), box);
                   if (both)
                     loops.convolve(stencil, call.in(1) + vector * filter, nullptr,
                                    advance(call.out(0), at, box.half), box);
                 });
  };
  if (both) {
    kernel.inputs.push_back(x);
    kernel.outputs.push_back(w);
    kernel.flops *= 2;
    kernel.may_overwrite = {{0, 2}};
  }
  // Each share of the boxes sums into its own copy of the gradient.
  const int64_t shares = std::min(batch * boxes, round_up(ceil_div(64, used), 2));
  const size_t copies = kernel.reserve(shares * used * filter);
  kernel.run_slice = [=](const Call& call, Slice slice) {
    correlate(call, slice.index, 0, batch * boxes, slice.thread,
              call.out(both) + slice.index * filter);
  };
  kernel.run = [=](const Call& call) {
    parallel_for(shares * used, cells * 4 * batch * boxes / shares, [&](int64_t task, int thread) {
      const int64_t share = task / used, total = batch * boxes;
      correlate(call, task % used, total * share / shares, total * (share + 1) / shares, thread,
                call.temporary(copies) + task * filter);
    });
    sum_parts(call.out(both), call.temporary(copies), shares, used * filter);
    if (both && used < plan.vectors) x.clear_padding(call.out(0));
  };
  return kernel;
}

}  // namespace

std::optional<Kernel> depthwise_conv(const Conv& c) { return make(c, false); }

// One tile of dy serves both gradients, and dx lands on the x that was just read.
std::optional<Kernel> depthwise_gradients(const Conv& c) { return make(c, true); }

}  // namespace kancil
