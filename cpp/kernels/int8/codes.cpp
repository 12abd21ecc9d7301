// To and from the codes of a quantized tensor, and the sums, concats and pools that stay in them.
#include <cstring>

#include "kernels/int8/int8.h"

namespace kancil {
namespace {

constexpr int64_t kPiece = 4096, kCells = 64;

const simd::Int8Loops& loops() { return simd::loops<simd::Int8Loops>(); }

Kernel to_codes(const Problem& p) {
  const Layout y = codes_of(p.result(), p.op.flag("rows"));
  const Format format =
      p.op.flag("rows") ? Format::plain : p.inputs[0].format().value_or(Format::plain);
  const Layout x(p.result(), Type::f32, format);
  const bool straight = x.with(Type::u8) == y;
  const Planes view = straight ? Planes{1, 1, x.count(), 1} : planes(p.result(), format);
  const int64_t channels = straight ? 1 : p.result()[1], piece = kPiece / view.lanes;
  Kernel kernel{"kancil:int8", {x}, {y}};
  kernel.fallible = true;
  kernel.run = [=, scale = p.op.number("scale"), zero = p.op.number("zero")](const Call& call) {
    const int64_t pieces = ceil_div(view.positions, piece);
    std::atomic<bool> invalid = false;
    parallel_for(view.batch * pieces, piece * channels, [&](int64_t task, int) {
      const int64_t n = task / pieces, first = task % pieces * piece,
                    count = std::min(piece, view.positions - first);
      uint8_t codes[kPiece], *const to =
                                 call.out<uint8_t>(0) + (n * view.positions + first) * channels;
      for (int64_t block = 0; block < view.blocks; ++block) {
        const float* from =
            call.in(0) + ((n * view.blocks + block) * view.positions + first) * view.lanes;
        if (loops().quantize(from, straight ? to : codes, count * view.lanes, scale, zero))
          invalid = true;
        const int64_t width = std::min(view.lanes, channels - block * view.lanes), step = channels,
                      lanes = view.lanes;
        uint8_t* const column = to + block * lanes;
        for (int64_t lane = 0; lane < width && !straight; lane += width - lane < 8 ? 1 : 8)
          if (width - lane < 8)
            for (int64_t i = 0; i < count; ++i) column[i * step + lane] = codes[i * lanes + lane];
          else
            for (int64_t i = 0; i < count; ++i)
              std::memcpy(column + i * step + lane, codes + i * lanes + lane, 8);
      }
    });
    if (invalid)
      fail("quantize: a tensor of ", y.count(), " values has NaN, which int8 cannot hold");
  };
  return kernel;
}

Kernel from_codes(const Problem& p) {
  const Layout x = codes_of(p.result(), p.inputs[0].plain());
  return {"kancil:int8",
          {x},
          {x.with(Type::f32)},
          [count = x.count(), scale = p.op.number("scale"),
           zero = p.op.number("zero")](const Call& call) {
            parallel_spans(count, [&](int64_t at, int64_t n) {
              loops().dequantize(call.in<uint8_t>(0) + at, call.out(0) + at, n, scale, zero);
            });
          }};
}

simd::Mixing mixing(const Problem& p, size_t i) {
  const std::vector<double>&gains = p.op.numbers("gains"), &bounds = p.op.numbers("bounds");
  return {nullptr,
          nullptr,
          nullptr,
          1,
          0,
          0,
          float(gains[i]),
          float(gains.back()),
          float(p.op.numbers("shifts")[i]),
          float(bounds[0]),
          float(bounds[1])};
}

// Of one tensor or two.
Kernel sum(const Problem& p) {
  const Layout y = codes_of(p.result(), p.inputs[0].plain());
  const bool two = p.inputs.size() == 2;
  return {"kancil:int8",
          std::vector(p.inputs.size(), y),
          {y},
          [how = mixing(p, 0), two, count = y.count()](const Call& call) {
            parallel_spans(count, [&](int64_t at, int64_t n) {
              simd::Mixing m = how;
              m.a = call.in<uint8_t>(0) + at, m.b = two ? call.in<uint8_t>(1) + at : nullptr;
              m.y = call.out<uint8_t>(0) + at, m.width = n;
              loops().mix(m);
            });
          },
          {{0, 0}}};
}

// Along the channels.
Kernel concat(const Problem& p) {
  Kernel kernel{"kancil:int8", {}, {codes_of(p.result())}};
  const int64_t channels = p.result()[1], rows = product(p.result()) / channels;
  std::vector<simd::Mixing> parts;
  for (size_t i = 0; i < p.inputs.size(); ++i) {
    kernel.inputs.push_back(codes_of(p.shape(i))), parts.push_back(mixing(p, i));
    parts[i].width = p.shape(i)[1], parts[i].y_row = channels;
  }
  kernel.run = [=](const Call& call) {
    parallel_ranges(rows, channels, [&](int64_t begin, int64_t end, int) {
      uint8_t* y = call.out<uint8_t>(0) + begin * channels;
      for (size_t i = 0; i < parts.size(); y += parts[i++].width) {
        simd::Mixing m = parts[i];
        m.a = call.in<uint8_t>(i) + begin * m.width, m.y = y, m.rows = end - begin;
        loops().mix(m);
      }
    });
  };
  return kernel;
}

// A gain of 0 means the maximum. Otherwise it is that of the mean.
Kernel pool(const Problem& p) {
  const Shape &x = p.shape(0), &y = p.result();
  const Sliding s =
      Sliding{{x.begin() + 2, x.end()}, {y.begin() + 2, y.end()},  p.op.integers("window"),
              p.op.integers("stride"),  p.op.integers("dilation"), p.op.integers("pad_begin")}
          .widened(3);
  Shape ends = p.op.integers("pad_end");
  ends.insert(ends.begin(), 3 - ends.size(), 0);
  const int64_t channels = x[1], taps = product(s.kernel), lines = x[0] * s.out[0] * s.out[1];
  const float gain = p.op.number("gain"), zero = p.op.number("zero"), shift = p.op.number("shift");
  Kernel kernel{"kancil:int8", {codes_of(x)}, {codes_of(y)}};
  kernel.reserve<const uint8_t*>(round_up(taps, 16) * p.device.threads);
  const int64_t pieces = ceil_div(s.out[2], kCells);
  kernel.run = [=, pool = loops().pool,
                counts_padding = p.op.flag("count_padding")](const Call& call) {
    parallel_for(lines * pieces, kCells * taps * channels / 4, [&](int64_t task, int thread) {
      const uint8_t** rows = call.temporary<const uint8_t*>(0) + thread * round_up(taps, 16);
      int64_t low[3], high[3], counted[3];
      const auto place = [&](int i, int64_t at) {
        const int64_t first = at * s.stride[i] - s.before[i];
        low[i] = first < 0 ? first + round_up(-first, s.dilation[i]) : first;
        high[i] = std::min(first + s.reach(i), s.in[i]);
        counted[i] = std::min(s.kernel[i], s.in[i] + ends[i] - first);
      };
      const int64_t line = task / pieces, start = task % pieces * kCells;
      const uint8_t* from =
          call.in<uint8_t>(0) + line / s.out[1] / s.out[0] * product(s.in) * channels;
      uint8_t* const to = call.out<uint8_t>(0) + line * s.out[2] * channels;
      place(0, line / s.out[1] % s.out[0]), place(1, line % s.out[1]);
      for (int64_t cell = start; cell < std::min(start + kCells, s.out[2]); ++cell) {
        int64_t count = 0;
        place(2, cell);
        for (int64_t d = low[0]; d < high[0]; d += s.dilation[0])
          for (int64_t h = low[1]; h < high[1]; h += s.dilation[1])
            for (int64_t w = low[2]; w < high[2]; w += s.dilation[2])
              rows[count++] = from + ((d * s.in[1] + h) * s.in[2] + w) * channels;
        const int64_t divisor = counts_padding ? counted[0] * counted[1] * counted[2] : count;
        const float each = gain / std::max<int64_t>(divisor, 1);
        pool(rows, count, channels, to + cell * channels, each, shift - each * count * zero);
      }
    });
  };
  return kernel;
}

const Family kTo("to_codes", 1, to_codes), kFrom("from_codes", 1, from_codes, Family::kBytes);
const Family kSum("int8_sum", 1, sum, Family::kBytes), kConcat("int8_concat", 0, concat);
const Family kPool("int8_pool", 0, pool);

}  // namespace
}  // namespace kancil
