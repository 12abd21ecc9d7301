// Pooling and upsampling. Along each axis a table lists the input positions that an output reads;
// the gradient runs the same loop on the transposed table.
#include "simd/window.h"

#include <numeric>

#include "kernels/epilogue.h"

namespace kancil {
namespace {

using simd::Tap;
constexpr int64_t kMostTaps = 1 << 26;

struct Table {
  int64_t sources;
  Shape starts = {0};
  std::vector<Tap> taps = {};

  int64_t size() const { return starts.size() - 1; }
  void add(int64_t position, double weight) { taps.emplace_back(position, weight); }
  simd::Taps view() const { return {taps.data(), starts.data()}; }
  void close() { starts.push_back(taps.size()); }
  int64_t widest() const {
    int64_t most = 0;
    for (int64_t i = 0; i < size(); ++i) most = std::max(most, starts[i + 1] - starts[i]);
    return most;
  }

  Table transposed() const {
    Table result{size(), Shape(sources + 1), std::vector<Tap>(taps.size())};
    for (const Tap& tap : taps) ++result.starts[tap.position + 1];
    std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
    Shape next = result.starts;
    for (int32_t i = 0; i < size(); ++i)
      for (int64_t t = starts[i]; t < starts[i + 1]; ++t)
        result.taps[next[taps[t].position]++] = {i, taps[t].weight};
    return result;
  }
};

Table pooling_table(const Request& op, size_t axis, int64_t in, int64_t out) {
  const int64_t kernel = op.integers("window")[axis], stride = op.integers("stride")[axis];
  const int64_t dilation = op.integers("dilation")[axis], before = op.integers("pad_begin")[axis];
  const int64_t after = op.integers("pad_end")[axis];
  const bool count_padding = op.flag("count_padding");
  if (out * std::min(kernel, in) > kMostTaps)
    fail("pooling: ", out, " windows of ", kernel, " along one axis pass the limit of 2^26 cells");
  Table table{in};
  for (int64_t o = 0; o < out; ++o, table.close()) {
    const int64_t start = o * stride - before;
    const int64_t first = start < 0 ? ceil_div(-start, dilation) : 0;
    const int64_t end = std::min(kernel, ceil_div(std::max<int64_t>(in - start, 0), dilation));
    const int64_t divisor = count_padding ? std::min(kernel, in + after - start) : end - first;
    for (int64_t k = first; k < end; ++k) table.add(start + k * dilation, 1.0 / divisor);
  }
  return table;
}

// `step` is the distance in the input between neighbouring outputs.
Table upsampling_table(const Request& op, size_t axis, int64_t in, int64_t out) {
  const double step = op.numbers("step")[axis];
  const bool nearest = op.text("mode") == "nearest", corners = op.flag("align_corners");
  const bool area = op.text("mode") == "area";
  if (const int64_t size = area ? std::max(in, out) : out; 2 * size > kMostTaps)
    fail("upsample: a size of ", size, " passes the limit of 2^25 on one axis");
  Table table{in};
  for (int64_t o = 0; o < out; ++o, table.close()) {
    if (area) {
      const int64_t first = o * in / out, end = ceil_div((o + 1) * in, out);
      for (int64_t i = first; i < end; ++i) table.add(i, 1.0 / (end - first));
      continue;
    }
    // The nudge keeps a product that is exactly an integer from rounding to just below it.
    const double at = nearest   ? o * step * (1 + 1e-15)
                      : corners ? o * step
                                : std::max(0.0, (o + 0.5) * step - 0.5);
    const int64_t left = std::min<int64_t>(at, in - 1);
    const double share = nearest || left == in - 1 ? 0 : at - left;
    table.add(left, 1 - share);
    if (share > 0) table.add(left + 1, share);
  }
  return table;
}

// Three spatial axes, the missing ones of length 1.
using Tables = std::array<Table, 3>;

template <auto kMakeTable>
Tables make_tables(const Request& op, const Shape& in, const Shape& out, bool backward) {
  for (const Shape& shape : {in, out})
    if (product(shape, 2) > INT32_MAX)
      fail(op.name, ": a map of ", product(shape, 2), " positions passes the limit of 2^31 - 1");
  const Table unit{1, {0, 1}, {{0, 1}}};
  Tables tables = {unit, unit, unit};
  for (size_t i = 2; i < in.size(); ++i) {
    const Table table = kMakeTable(op, i - 2, in[i], out[i]);
    tables[i + 3 - in.size()] = backward ? table.transposed() : table;
  }
  return tables;
}

// Calls loop(call, rows, input offset, output offset, first position) over the output's slices.
template <class Loop>
Kernel windowed(const Problem& p, const char* name, const Tables& t, bool sums, Loop loop) {
  Format format = p.inputs[0].format().value_or(Format::plain);
  if (format == Format::plain) format = p.device.preferred(p.shape(0));
  const bool rounds_often = sums && t[0].widest() * t[1].widest() > simd::kMostRows;
  const Layout x(p.shape(0), rounds_often ? Type::f32 : p.inputs[0].type(), format);
  const Planes in = planes(x.shape(), format);
  const Layout y(p.result(), x.type(), format);
  Kernel kernel{name, {x}, {y}};
  if (p.op.name == "max_pool") kernel.outputs.push_back(y.with(Type::s32));
  if (p.op.name == "max_pool_backward") kernel.inputs.push_back(x.with(Type::s32));
  const std::optional<Epilogue> epilogue = Epilogue::take(p, kernel);
  const bool streams =
      outgrows_cache(y) && !rounds_often && !epilogue && in.lanes % machine().lanes == 0;
  kernel.run = [=, half = x.half()](const Call& call) {
    const int64_t depth = t[0].size(), height = t[1].size(), width = t[2].size();
    const int64_t work = std::max<int64_t>(width, t[2].taps.size()) * in.lanes * 2;
    parallel_ranges(
        in.batch * in.blocks * depth * height, work, [&](int64_t row, int64_t end, int) {
          const int64_t line = width * in.lanes, most = epilogue ? ceil_div(16384, line) : height;
          for (int64_t rows; row < end; row += rows) {
            const int64_t slice = row / height, d = slice % depth, top = slice * height;
            const int64_t from = slice / depth * in.positions * in.lanes, to = top * line;
            const Tap* slices = t[0].taps.data();
            rows = std::min({end - row, top + height - row, most});
            loop(call,
                 {advance(call.in(0), from, half), advance(call.out(0), to, half),
                  slices + t[0].starts[d], slices + t[0].starts[d + 1], t[1].view(), t[2].view(),
                  row - top, row - top + rows, width, t[1].sources, t[2].sources, in.lanes, half,
                  streams},
                 from, to, d * height * width);
            if (epilogue) (*epilogue)(call, row* line, rows* line);
          }
        });
  };
  return kernel;
}

const simd::WindowLoops& loops() { return simd::loops<simd::WindowLoops>(); }

template <auto kMakeTable>
Kernel weighted(const Problem& p) {
  const bool backward = p.op.flag("backward");
  const Tables tables = make_tables<kMakeTable>(p.op, backward ? p.result() : p.shape(0),
                                                backward ? p.shape(0) : p.result(), backward);
  return windowed(p, "kancil:resample", tables, true,
                  [](const Call&, const simd::Windowing& w, auto...) { loops().weighted_sum(w); });
}

// The second output holds the winners' positions.
Kernel max_pool(const Problem& p) {
  Kernel kernel = windowed(p, "kancil:max_pool",
                           make_tables<pooling_table>(p.op, p.shape(0), p.result(), false), false,
                           [](const Call& call, const simd::Windowing& w, int64_t, int64_t to,
                              int32_t) { loops().maximum(w, call.out<int32_t>(1) + to); });
  const Layout y = kernel.outputs[0];
  // A window that lies wholly in the padding gives -inf, in the padding channels too.
  kernel.run = [y, pool = kernel.run](const Call& call) {
    pool(call);
    y.clear_padding(call.out(0));
  };
  return kernel;
}

Kernel max_pool_backward(const Problem& p) {
  // dy comes to the winners' Format, which is the forward pass's.
  Problem routed = p;
  routed.inputs[0] = p.inputs[1].with(p.inputs[0].type());
  return windowed(routed, "kancil:max_pool",
                  make_tables<pooling_table>(p.op, p.result(), p.shape(0), true), true,
                  [](const Call& call, const simd::Windowing& w, int64_t from, int64_t,
                     int32_t first) { loops().route(w, call.in<int32_t>(1) + from, first); });
}

const Family kAveragePool("avg_pool", 1, weighted<pooling_table>);
const Family kUpsample("upsample", 1, weighted<upsampling_table>);
const Family kMaxPool("max_pool", 1, max_pool),
    kMaxPoolBackward("max_pool_backward", 2, max_pool_backward);

}  // namespace
}  // namespace kancil
