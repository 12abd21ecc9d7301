// Kancil's own int8 convolution. A task copies the rows that it reads, with their padding, into
// its cache. A transposed convolution is an ordinary one for each phase of its stride.
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/int8/int8.h"

namespace kancil {
namespace {

// Along one axis, output `start` + j * `out_step` reads input j * `in_step` + each tap's offset.
struct Line {
  int64_t start, out_step, in_step, count;
  std::vector<int64_t> taps = {}, offsets = {};

  int64_t first() const { return offsets.empty() ? 0 : offsets.front(); }
  int64_t extent(int64_t outputs) const {
    return (outputs - 1) * in_step + 1 + (offsets.empty() ? 0 : offsets.back() - first());
  }
};

std::vector<Line> lines_of(const Sliding& s, size_t axis, bool transposed) {
  const int64_t stride = s.stride[axis], taps = s.kernel[axis], out = s.out[axis];
  std::vector<Line> lines;
  for (int64_t start = 0; start < (transposed ? std::min(stride, out) : 1); ++start) {
    Line line = transposed ? Line{start, stride, 1, ceil_div(out - start, stride)}
                           : Line{0, 1, stride, out};
    for (int64_t i = 0; i < taps; ++i) {
      const int64_t tap = transposed ? taps - 1 - i : i,
                    at = tap * s.dilation[axis] - s.before[axis];
      if (transposed && (start - at) % stride) continue;
      line.taps.push_back(tap), line.offsets.push_back(transposed ? (start - at) / stride : at);
    }
    lines.push_back(line);
  }
  return lines;
}

struct Phase {
  Line lines[3];
  int64_t rows = 1, bands = 1, splits = 1;  // a task has a band of rows, and a split of the panels
  int64_t first_task = 0;
  bool in_place = false;
  Shape box = {}, from = {}, to = {};
  std::vector<simd::Stretch> stretches = {};
  std::vector<Shape> taps = {};        // of each stretch
  size_t packed = 0, panel_bytes = 0;  // its sums' starts lie at `packed`, and the panels follow
};

struct Plan {
  Int8Conv c;
  Sliding s;
  simd::Dots dots;
  int64_t lanes = machine().lanes, panel = 2 * lanes, batch = c.batch;
  int64_t ins = c.in_channels / c.groups,
          outs = c.depthwise() ? c.groups : c.out_channels / c.groups;
  int64_t group_panels = ceil_div(outs, panel), panels = group_panels * (c.out_channels / outs);
  std::vector<Phase> phases = {};
  Shape slots = {};
  int64_t tasks = 0, local = 0;
  size_t bytes = 0;

  int64_t channel(int64_t index) const {
    return index / group_panels * outs + index % group_panels * panel;
  }
  int64_t width(int64_t index) const {
    return std::min(panel, outs - index % group_panels * panel);
  }

  // Neighbouring taps of a dense window are one stretch of memory.
  void add_stretches(Phase& p) const {
    const auto& [d, h, w] = p.lines;
    int64_t end = -1;
    for (size_t i = 0; i < d.taps.size(); ++i)
      for (size_t j = 0; j < h.taps.size(); ++j)
        for (size_t k = 0; k < w.taps.size(); ++k) {
          const int64_t offset =
              (((d.offsets[i] - d.first()) * p.box[1] + h.offsets[j] - h.first()) * p.box[2] +
               w.offsets[k] - w.first()) *
              c.in_channels;
          if (offset != end || c.groups > 1)
            p.stretches.push_back({offset, 0}), p.taps.emplace_back();
          p.taps.back().push_back((d.taps[i] * s.kernel[1] + h.taps[j]) * s.kernel[2] + w.taps[k]);
          p.stretches.back().quads = ceil_div(p.taps.back().size() * ins, 4), end = offset + ins;
        }
    for (const simd::Stretch& stretch : p.stretches)
      p.panel_bytes += stretch.quads * panel * (dots == simd::Dots::widened ? 8 : 4);
    if (c.depthwise()) p.panel_bytes = ceil_div(p.stretches.size(), 2) * panel * 4;
  }

  // Small weights stay in the first cache beside a band. Large ones want many windows for a pass.
  void cut(Phase& p, int threads) const {
    const auto& [d, h, w] = p.lines;
    const int64_t row = d.extent(1) * h.in_step * w.extent(w.count) * c.in_channels;
    const int64_t weights = c.operands[1].count(),
                  unit = w.count % 4 ? 4 / std::gcd(w.count, 4) : 1;
    const bool small = weights <= machine().l1 && !c.depthwise() && c.taps == 1;
    p.rows = small ? machine().l1 / 2 / (row + w.count * c.out_channels) : machine().l2 / 4 / row;
    p.rows = std::clamp<int64_t>(p.rows, 1, h.count);
    p.bands = ceil_div(h.count, p.rows);
    const auto all = [&] { return batch * d.count * p.bands * p.splits; };
    while (all() % threads && all() < 8 * threads) {
      const bool by_panels = !c.depthwise() && 2 * p.splits <= panels;
      if (by_panels && (weights / p.splits > row * h.count / p.bands || p.bands >= h.count))
        ++p.splits;
      else if (p.bands < h.count)
        ++p.bands;
      else
        break;
    }
    p.rows = ceil_div(h.count, p.bands);
    if (p.rows > 4 * unit) p.rows = std::min(round_up(p.rows, unit), h.count);
    p.bands = ceil_div(h.count, p.rows);
  }

  void add(Phase p, int threads) {
    const auto& [d, h, w] = p.lines;
    cut(p, threads);
    p.in_place = !c.depthwise() && ins % 4 == 0;
    for (size_t i = 0; i < 3; ++i)
      p.in_place &= p.lines[i].first() >= 0 &&
                    p.lines[i].first() + p.lines[i].extent(p.lines[i].count) <= s.in[i];
    p.box = p.in_place ? s.in : Shape{d.extent(1), h.extent(p.rows), w.extent(w.count)};
    if (!p.in_place) local = std::max(local, round_up(product(p.box) * c.in_channels + panel, 64));
    for (int64_t i = 0; i < p.rows; ++i)
      for (int64_t j = 0; j < w.count; ++j) {
        p.from.push_back((i * h.in_step * p.box[2] + j * w.in_step) * c.in_channels);
        p.to.push_back((i * h.out_step * s.out[2] + j * w.out_step) * c.out_channels);
      }
    add_stretches(p);
    p.first_task = tasks, tasks += batch * d.count * p.bands * p.splits;
    p.packed = bytes, bytes += round_up(panels * (panel * 4 + p.panel_bytes + 1), 64);
    phases.push_back(std::move(p));
  }

  // After a phase's panels, a byte for each tells how its products may be summed.
  size_t dots_at(const Phase& p) const { return p.packed + panels * (panel * 4 + p.panel_bytes); }

  static bool pairs_fit(const int8_t* w, int64_t quads) {
    int worst = 0;
    for (const int8_t* end = w + quads / 2 * 8; w < end; w += 8)
      for (int j = 0; j < 4; j += 2) {
        const int a = w[j], b = w[j + 1], c = w[j + 4], d = w[j + 5];
        worst = std::max(worst, abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d));
      }
    return worst <= 2 * 128;
  }

  void pack(const Phase& p, int64_t index, const int8_t* codes, std::byte* packed) const {
    auto* starts = reinterpret_cast<int32_t*>(packed + p.packed) + index * panel;
    std::byte* const to = packed + p.packed + panels * panel * 4 + index * p.panel_bytes;
    auto* words = reinterpret_cast<int16_t*>(to);
    const int64_t step = c.weight_at(0, 1, 0), count = ins, each = panel;
    std::fill_n(starts, panel, 0), std::memset(to, 0, p.panel_bytes);
    bool pairs = dots == simd::Dots::narrow;
    std::vector<int8_t> line;
    for (int64_t lane = 0; lane < width(index); ++lane) {
      const int64_t slot = simd::slot_of(lane, lanes);
      const int8_t* filter = codes + c.weight_at(channel(index) + lane, 0, 0);
      for (int64_t i = 0, first = 0; i < int64_t(p.taps.size()); first += p.stretches[i++].quads) {
        const int64_t quads = p.stretches[i].quads;
        line.assign(4 * quads, 0);
        int8_t *const w = line.data(), *next = w;
        for (int64_t tap : p.taps[i])
          for (int64_t in = 0; in < count; ++in) *next++ = filter[in * step + tap];
        starts[slot] -= std::accumulate(w, next, 0) * c.zero;
        pairs = pairs && pairs_fit(w, quads);
        if (c.depthwise())
          words[(i / 2 * panel + slot) * 2 + i % 2] = w[0];
        else if (dots == simd::Dots::widened)
          for (int64_t k = 0, at = slot / lanes * 4 * lanes + slot % lanes * 2; k < 4 * quads; ++k)
            words[(first + k / 4) * 4 * panel + at + k % 2 * 2 * lanes + k / 2 % 2] = w[k];
        else
          for (int64_t k = 0; k < quads; ++k)
            std::memcpy(to + ((first + k) * each + slot) * 4, w + 4 * k, 4);
      }
    }
    packed[dots_at(p) + index] = std::byte(pairs ? simd::Dots::paired : dots);
  }

  void run(const Call& call, int64_t task, uint8_t* own) const {
    const Phase& p = *--std::ranges::upper_bound(phases, task, {}, &Phase::first_task);
    const auto& [d, h, w] = p.lines;
    task -= p.first_task;
    const int64_t split = task % p.splits, band = task / p.splits % p.bands;
    const int64_t plane = task / p.splits / p.bands % d.count,
                  n = task / p.splits / p.bands / d.count;
    const int64_t rows = std::min(p.rows, h.count - band * p.rows);
    const std::array first = {plane * d.in_step + d.first(), band * p.rows * h.in_step + h.first(),
                              w.first()};
    const uint8_t* x = call.in<uint8_t>(0) + n * product(s.in) * c.in_channels;
    if (p.in_place)
      x += ((first[0] * s.in[1] + first[1]) * s.in[2] + first[2]) * c.in_channels;
    else
      gather(x, s.in, c.in_channels, {first, {p.box[0], p.box[1], p.box[2]}}, c.zero, own), x = own;
    const int64_t to = (((n * s.out[0] + d.start + plane * d.out_step) * s.out[1] + h.start +
                         band * p.rows * h.out_step) *
                            s.out[2] +
                        w.start) *
                       c.out_channels;
    const std::byte* packed = call.in<std::byte>(1) + p.packed;
    const auto& loops = simd::loops<simd::Int8Loops>();
    for (int64_t i = panels * split / p.splits; i < panels * (split + 1) / p.splits; ++i) {
      const int64_t at = to + channel(i);
      const simd::Windows windows{x + i / group_panels * ins,
                                  p.from.data(),
                                  p.to.data(),
                                  rows * w.count,
                                  p.stretches.data(),
                                  int64_t(p.stretches.size()),
                                  c.depthwise() ? outs : width(i),
                                  packed + panels * panel * 4 + i * p.panel_bytes,
                                  reinterpret_cast<const int32_t*>(packed) + i * panel,
                                  call.temporary(0) + i * panel,
                                  call.temporary(0) + (panels + i) * panel,
                                  c.ending.adds ? call.in<uint8_t>(4) + at : nullptr,
                                  call.out<std::byte>(0) + at * size_of(c.y.type()),
                                  &c.ending,
                                  simd::Dots(call.in<std::byte>(1)[dots_at(p) + i])};
      if (c.depthwise()) return loops.depthwise(windows);
      loops.dense(windows);
    }
  }
};

// One axis is taken as the rows, and so are all the positions of a plain 1x1 convolution.
Plan planned(const Int8Conv& c, int threads) {
  const Machine& m = machine();
  const auto dots = m.vnni && m.isa == simd::Isa::avx512       ? simd::Dots::vnni
                    : c.narrow && m.isa != simd::Isa::baseline ? simd::Dots::narrow
                                                               : simd::Dots::widened;
  Plan plan{c, c.window, dots};
  Sliding& s = plan.s;
  if (c.taps == 1 && product(s.stride) == 1 && s.in == s.out && s.before == Shape(s.rank())) {
    const Shape count = {std::exchange(plan.batch, 1) * product(s.in)};
    s = {count, count, {1}, {1}, {1}, {0}};
  }
  if (s.rank() == 1)
    for (Shape* sizes : {&s.in, &s.out, &s.kernel, &s.stride, &s.dilation, &s.before})
      sizes->push_back(sizes != &s.before);
  s = s.widened(3);
  const bool transposed = c.form == "transposed";
  for (const Line& d : lines_of(s, 0, transposed))
    for (const Line& h : lines_of(s, 1, transposed))
      for (const Line& w : lines_of(s, 2, transposed)) plan.add({{d, h, w}}, threads);
  for (int64_t out = 0; out < c.out_channels; ++out)
    plan.slots.push_back(out / plan.outs * plan.group_panels * plan.panel +
                         simd::slot_of(out % plan.outs, plan.lanes));
  return plan;
}

}  // namespace

Kernel direct_int8_conv(const Int8Conv& c, int threads) {
  const auto plan = std::make_shared<const Plan>(planned(c, threads));
  const int64_t slots = plan->panels * plan->panel;
  Kernel kernel = c.kernel(slots);
  const Layout packed({int64_t(plan->bytes)}, Type::s8);
  kernel.weight_transform = std::make_shared<const Kernel>(
      Kernel{"kancil:int8_weights", {c.operands[1]}, {packed}, [plan](const Call& call) {
               for (const Phase& p : plan->phases)
                 parallel_for(plan->panels, p.panel_bytes, [&](int64_t index, int) {
                   plan->pack(p, index, call.in<int8_t>(0), call.out<std::byte>(0));
                 });
             }});
  const size_t local = kernel.reserve<std::byte>(plan->local * threads);
  kernel.run = [plan, slots, local,
                work = int64_t(kernel.flops / plan->tasks / 16)](const Call& call) {
    const Int8Conv& c = plan->c;
    float* gains = call.temporary(0);
    std::fill_n(gains, 2 * slots, 0.f);
    for (int64_t out = 0; out < c.out_channels; ++out) {
      gains[plan->slots[out]] = call.in(2)[out] * c.gain;
      gains[slots + plan->slots[out]] = call.in(3)[out] * c.bias_gain + c.shift;
    }
    parallel_for(plan->tasks, work, [&](int64_t task, int thread) {
      plan->run(call, task, call.temporary<uint8_t>(local) + thread * plan->local);
    });
  };
  return kernel;
}

}  // namespace kancil
