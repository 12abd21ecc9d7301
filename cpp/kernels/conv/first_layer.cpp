// Few channels, read from the plain float32 in which images come. A task copies the lines that a
// stretch of one output row needs, of every channel, into a zero-padded tile. The windows are then
// rows of a matrix that overlap.
#include "kernels/conv/conv.h"
#include "simd/im2col.h"
#include "simd/product.h"

namespace kancil {
namespace {

constexpr int64_t kMostChannels = 4, kLongestStretch = 240, kMostTileFloats = 1 << 16;

struct Tile {
  Sliding s;
  int64_t lines, depth, stretches, pitch;  // in bfloat16, the depth counts pairs of lines

  explicit Tile(const Conv& c)
      : s(c.window.widened(2)),
        lines(c.in_channels * s.kernel[0]),
        depth(ceil_div(lines, 1 + c.half())),
        stretches(ceil_div(s.out[1], kLongestStretch)),
        pitch(pitch_of(span(ceil_div(s.out[1], stretches)) + machine().lanes)) {}

  int64_t span(int64_t windows) const { return (windows - 1) * s.stride[1] + s.reach(1); }

  void fill(const float* image, int64_t row, int64_t at, int64_t count, bool half,
            float* cells) const {
    const auto line = [&](int64_t i) -> const float* {
      const int64_t h = row * s.stride[0] - s.before[0] + i % s.kernel[0] * s.dilation[0];
      if (i >= lines || h < 0 || h >= s.in[0]) return nullptr;
      return image + (i / s.kernel[0] * s.in[0] + h) * s.in[1];
    };
    const auto pad_line = simd::loops<simd::Im2colLoops>().pad_line;
    for (int64_t k = 0; k < depth; ++k) {
      const float* pair[] = {line(k << half), half ? line(2 * k + 1) : nullptr};
      pad_line(pair, s.in[1], at * s.stride[1] - s.before[1], span(count), half, cells + k * pitch);
    }
  }
};

Kernel make(const Conv& c, const Tile& t) {
  const bool half = c.half();
  const Layout y = c.stored(c.y, c.y_format);
  Kernel kernel = c.kernel("kancil:first_layer", Layout(c.x), packed_weights(c, 1, half), y);
  const Finish finish(c, kernel);
  const Planes view = planes(c.y, c.y_format);
  const int64_t lanes = machine().lanes, size = t.depth * t.pitch,
                block = view.positions * view.lanes;
  simd::Product shape{};
  shape.n = c.out_channels, shape.k = t.depth, shape.groups = t.s.kernel[1];
  shape.a_row = t.s.stride[1], shape.a_column = t.pitch, shape.a_group = t.s.dilation[1];
  shape.b_row = lanes, shape.b_group = t.depth * lanes,
  shape.b_vector = shape.groups * shape.b_group;
  shape.c_row = view.lanes, shape.c_vector = view.blocks > 1 ? block : lanes;
  shape.low = finish.low, shape.high = finish.high, shape.half = shape.paired = half;
  kernel.reserve(size * c.device.threads);
  kernel.tasks = c.batch * t.s.out[0] * t.stretches;
  kernel.run = [=, tasks = kernel.tasks, image = product(c.x, 1),
                biased = c.biased](const Call& call) {
    parallel_for(tasks, size * ceil_div(shape.n, lanes), [&](int64_t task, int thread) {
      const int64_t width = t.s.out[1], stretch = task % t.stretches;
      const int64_t sample = task / t.stretches / t.s.out[0], row = task / t.stretches % t.s.out[0];
      const int64_t first = width * stretch / t.stretches;
      const int64_t at = sample * view.blocks * block + (row * width + first) * view.lanes;
      float* cells = call.temporary(0) + thread * size;
      simd::Product p = shape;
      p.m = width * (stretch + 1) / t.stretches - first;
      t.fill(call.in(0) + sample * image, row, first, p.m, half, cells);
      p.a = cells, p.b = call.in(1), p.c = static_cast<float*>(advance(call.out(0), at, half));
      if (biased) p.bias = call.in(2);
      if (const void* addend = finish.addend(call))
        p.addend = static_cast<const float*>(advance(addend, at, half));
      simd::loops<simd::ProductLoops>().multiply(p);
      if (finish.interpreted) (*finish.interpreted)(call, at, p.m* view.lanes, view.blocks, block);
    });
    y.clear_padding(call.out(0));
  };
  return kernel;
}

}  // namespace

std::optional<Offer> first_layer_conv(const Conv& c) {
  if (c.direction != Direction::forward || c.groups > 1 || c.in_channels > kMostChannels ||
      c.window.rank() > 2 || c.suits_amx())
    return std::nullopt;
  // The product steps from vector to vector, so a block must be one.
  const Planes view = planes(c.y, c.y_format);
  if (view.blocks > 1 && view.lanes != machine().lanes) return std::nullopt;
  const Tile t(c);
  // A shorter row leaves registers idle.
  if (t.s.out[1] < 6 || t.pitch > kMostTileFloats / t.depth) return std::nullopt;
  // Into blocks of channels, its short products were timed as a tenth slower than others.
  const double each = c.product_cost() * (c.y_format == Format::channels_last ? 1 : 1.1);
  const double products = 1.0 * c.batch * product(t.s.out) * t.lines * t.s.kernel[1] *
                          round_up(c.out_channels, machine().lanes);
  return Offer{each * products / (c.half() ? machine().bf16_speed : 1), Layout(c.x),
               c.stored(c.y, c.y_format), c.own_form(), [&c, t] { return make(c, t); }};
}

}  // namespace kancil
