// Depthwise convolution with any kernel, stride and dilation. The plan lists, for each row of the
// result, the lines of taps that reach it, so the loops know nothing of axes, directions or
// padding.
#include "simd/depthwise.h"

#include <numeric>
#include <ranges>
#include <utility>

#include "kernels/chain.h"
#include "kernels/conv/conv.h"

namespace kancil {
namespace {

constexpr int64_t kLongestRow = 480;   // whole strips, at any vector width
constexpr int64_t kBand = 1024;        // positions in a task
constexpr int64_t kLongestSum = 8192;  // positions whose products go into one running sum
constexpr double kMostListed = 1 << 21;

const simd::DepthwiseLoops& loops() { return simd::loops<simd::DepthwiseLoops>(); }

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

// A tensor as vectors of channels.
struct Maps {
  Planes view;
  int64_t offset(int64_t sample, int64_t channel) const {
    return (sample * view.blocks + channel / view.lanes) * view.positions * view.lanes +
           channel % view.lanes;
  }
};

struct Plan {
  Maps source, target;
  simd::Stencil stencil;
  std::vector<simd::Line> lines;
  std::vector<simd::StencilRow> rows;  // and one that marks the map's end
  std::vector<int64_t> bands = {0};    // the first row of each, and the end
  int64_t channels;                    // with those that pad both tensors

  explicit Plan(const Conv& c);

  int64_t band_count() const { return std::ssize(bands) - 1; }

  // Calls body(part, its map's offset in the target) for parts [first, end) of the batch's bands.
  void each_part(const void* from, int64_t channel, int64_t first, int64_t end, auto body) const {
    const int lanes = std::min(machine().lanes, channels - channel);
    int64_t sample = first / band_count(), band = first % band_count();
    int64_t in = source.offset(sample, channel), out = target.offset(sample, channel);
    for (; first < end; ++first) {
      body(simd::StencilPart{&rows[bands[band]], rows.data() + bands[band + 1],
                             advance(from, in, stencil.half), lanes},
           out);
      if (++band < band_count()) continue;
      band = 0, in += source.offset(1, 0), out += target.offset(1, 0);
    }
  }
};

// The longest lines into which each of these numbers of taps divides.
int line_taps(int64_t fewest, int64_t most) {
  return *std::ranges::find_if(simd::kLineTaps, [=](int64_t taps) {
    return ceil_div(fewest, taps) * (taps - 1) <= fewest &&
           ceil_div(most, taps) * (taps - 1) <= most && (taps <= most + 1 || taps == 2);
  });
}

Plan::Plan(const Conv& c)
    : source{planes(c.x, c.x_format)},
      target{planes(c.y, c.y_format)},
      channels(std::min(source.view.blocks * source.view.lanes,
                        target.view.blocks * target.view.lanes)) {
  const bool transposed = c.direction == Direction::data;
  if (transposed) std::swap(source, target);
  const Sliding s = c.window.widened(3);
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

Kernel make(const Conv& c, bool both) {
  const Layout x = c.stored(c.x, c.x_format), y = c.stored(c.y, c.y_format);
  const Layout w = packed_weights(c, c.window.rank());
  Kernel kernel = c.kernel("kancil:depthwise", x, w, y);
  const auto plan = std::make_shared<const Plan>(c);
  const int threads = c.device.threads;
  if (!c.problem.epilogue) kernel.slices = std::min(slices_of(x, threads), slices_of(y, threads));
  const int64_t lanes = machine().lanes, filter = product(c.window.kernel) * lanes;
  const int64_t vectors = ceil_div(c.groups, lanes), bands = plan->band_count(),
                parts = c.batch * bands;
  const int64_t positions = plan->target.view.positions / bands;
  const bool half = c.half();

  // Each of these two takes one vector of channels through parts [first, end).
  if (c.direction != Direction::weights && !both) {
    // In channels-last memory, a vector's values are too far apart to interpret an epilogue on.
    const bool blocked = plan->target.view.lanes == lanes;
    const Finish finish(c, kernel, blocked);
    const auto convolve = [=, biased = c.biased, channels = c.groups](
                              const Call& call, int64_t vector, int64_t first, int64_t end) {
      float bias[16] = {};
      if (const int64_t channel = vector * lanes; biased)
        std::copy_n(call.in(2) + channel, std::min(lanes, channels - channel), bias);
      const void* addend = finish.addend(call);
      plan->each_part(
          call.in(0), vector * lanes, first, end, [&](const simd::StencilPart& part, int64_t at) {
            loops().convolve(
                plan->stencil, part, call.in(1) + vector * filter,
                {bias, addend ? advance(addend, at, half) : nullptr, finish.low, finish.high},
                advance(call.out(0), at, half));
            if (finish.interpreted)
              (*finish.interpreted)(call, at + part.row->target,
                                    part.end->target - part.row->target);
          });
    };
    // Tasks go in the order of memory.
    const int64_t run = blocked ? bands : 1;
    kernel.run = [=, result = kernel.outputs[0]](const Call& call) {
      parallel_for(parts * vectors, positions * filter / 2, [&](int64_t task, int) {
        const int64_t part = task / run / vectors * run + task % run;
        convolve(call, task / run % vectors, part, part + 1);
      });
      result.clear_padding(call.out(0));
    };
    kernel.run_slice = [=](const Call& call, Slice slice) {
      convolve(call, slice.index, 0, parts);
    };
    return kernel;
  }
  const int64_t pitch = round_up(filter, 32), together = ceil_div(kLongestSum, positions);
  kernel.reserve(threads * pitch);
  const auto correlate = [=](const Call& call, int64_t vector, int64_t first, int64_t end,
                             int thread, float* total) {
    float* sums = call.temporary(0) + thread * pitch;
    std::fill_n(total, filter, 0.f);
    for (; first < end; first += together) {
      std::fill_n(sums, filter, 0.f);
      plan->each_part(call.in(0), vector * lanes, first, std::min(first + together, end),
                      [&](const simd::StencilPart& part, int64_t at) {
                        loops().correlate(plan->stencil, part, sums,
                                          advance(call.in(1 + both), at, half));
                        if (both)
                          loops().convolve(plan->stencil, part, call.in(1) + vector * filter,
                                           {nullptr, nullptr, -INFINITY, INFINITY},
                                           advance(call.out(0), at, half));
                      });
      for (int64_t i = 0; i < filter; ++i) total[i] += sums[i];
    }
  };
  if (both) {
    kernel.inputs.push_back(x);
    kernel.outputs.push_back(w);
    kernel.flops *= 2;
    kernel.may_overwrite = {{0, 2}};
  }
  // Each share of the parts sums into its own copy of the gradient.
  const int64_t shares = std::min(parts, round_up(ceil_div(64, vectors), 2));
  const size_t copies = kernel.reserve(shares * vectors * filter);
  kernel.run_slice = [=](const Call& call, Slice slice) {
    correlate(call, slice.index, 0, parts, slice.thread, call.out(both) + slice.index * filter);
  };
  kernel.run = [=](const Call& call) {
    parallel_for(
        shares * vectors, positions * filter / 2 * parts / shares, [&](int64_t task, int thread) {
          const int64_t share = task / vectors;
          correlate(call, task % vectors, parts * share / shares, parts * (share + 1) / shares,
                    thread, call.temporary(copies) + task * filter);
        });
    sum_parts(call.out(both), call.temporary(copies), shares, vectors * filter);
    if (both) x.clear_padding(call.out(0));
  };
  return kernel;
}

}  // namespace

std::optional<Offer> depthwise_conv(const Conv& c) {
  if (!c.depthwise() || c.window.rank() > 3) return std::nullopt;
  // Each row that meets the padding, or a stride, in a way of its own lists all its taps.
  const Sliding& s = c.window;
  double listed = product(s.kernel);
  for (size_t i = 0; i + 1 < s.rank(); ++i)
    listed *= std::min(s.reach(i) + s.stride[i], std::max(s.in[i], s.out[i]));
  if (listed > kMostListed) return std::nullopt;
  const Format result = c.direction == Direction::data ? c.x_format : c.y_format;
  const bool left_out =
      c.own_form() == Kernel::Form::interpreted && result == Format::channels_last;
  return Offer{depthwise_cost(c, 1.1), c.stored(c.x, c.x_format), c.stored(c.y, c.y_format),
               left_out ? Kernel::Form::left_out : c.own_form(), [&c] { return make(c, false); }};
}

// One pass over dy serves both gradients, and dx lands on the x that was just read.
Kernel depthwise_gradients(const Conv& c) { return make(c, true); }

}  // namespace kancil
