// Convolution as matrix products over im2col tiles that fit in cache, on channels-last tensors.
#include <cstring>

#include "kernels/conv.h"
#include "simd/product.h"

namespace kancil {
namespace {

constexpr int64_t kRows = 96, kColumns = 256;  // positions and (tap, channel) pairs in a tile
constexpr size_t kMostAxes = 10;

// Some taps and some of a group's input channels. With several taps it has all the channels.
struct Columns {
  int64_t tap, taps, channel, channels;
  std::vector<std::pair<int64_t, int64_t>> runs = {};  // (offset, length) of an unpadded window
  int64_t width() const { return taps * channels; }
};

struct Tiling {
  Sliding s;
  int64_t batch, groups, in, out;  // `in` and `out` are a group's channels
  int64_t taps, positions;
  Shape steps;                // of the spatial axes of x
  Shape shifts, tap_offsets;  // each tap's distance from its window's start: per axis, and in x
  std::vector<Columns> columns;

  explicit Tiling(const Conv& c)
      : s(c.window),
        batch(c.batch),
        groups(c.groups),
        in(c.in_channels / groups),
        out(c.out_channels / groups),
        taps(product(s.kernel)),
        positions(product(s.out)),
        steps(row_major_strides(s.in)),
        tap_offsets(taps) {
    for (int64_t& step : steps) step *= c.in_channels;
    for (int64_t tap = 0; tap < taps; ++tap)
      for (size_t i = 0; i < s.rank(); ++i) {
        shifts.push_back(tap / product(s.kernel, i + 1) % s.kernel[i] * s.dilation[i]);
        tap_offsets[tap] += shifts.back() * steps[i];
      }
    const int64_t together = std::max<int64_t>(kColumns / in, 1);
    for (int64_t channel = 0; channel < in; channel += kColumns)
      for (int64_t tap = 0; tap < taps; tap += together) {
        Columns part{tap, std::min(together, taps - tap), channel,
                     std::min(kColumns, in - channel)};
        for (int64_t t = tap; t < tap + part.taps; ++t) {
          if (part.runs.empty() ||
              part.runs.back().first + part.runs.back().second != tap_offsets[t])
            part.runs.emplace_back(tap_offsets[t], 0);
          part.runs.back().second += part.channels;
        }
        columns.push_back(std::move(part));
      }
  }

  int64_t first(const Columns& part) const { return part.tap * in + part.channel; }

  // Calls move(cell of the tile, offset in x, length), with an offset of -1 for padding.
  // Rows count positions through the whole batch.
  template <class Move>
  void each_run(int64_t row, int64_t rows, int64_t group, const Columns& part, Move move) const {
    const size_t rank = s.rank();
    int64_t at[kMostAxes], start[kMostAxes], image = row, cell = 0;
    for (size_t i = rank; i-- > 0; image /= s.out[i]) at[i] = image % s.out[i];
    for (; rows > 0; --rows) {
      int64_t base = image * s.in[0] * steps[0] + group * in + part.channel;
      bool whole = true;
      for (size_t i = 0; i < rank; ++i) {
        start[i] = at[i] * s.stride[i] - s.before[i];
        whole &= start[i] >= 0 && start[i] + s.reach(i) <= s.in[i];
        base += start[i] * steps[i];
      }
      if (whole)
        for (const auto& [offset, length] : part.runs) {
          move(cell, base + offset, length);
          cell += length;
        }
      else
        for (int64_t tap = part.tap; tap < part.tap + part.taps; ++tap, cell += part.channels) {
          bool inside = true;
          for (size_t i = 0; i < rank; ++i)
            inside &= static_cast<uint64_t>(start[i] + shifts[tap * rank + i]) < uint64_t(s.in[i]);
          move(cell, inside ? base + tap_offsets[tap] : -1, part.channels);
        }
      size_t i = rank;
      while (i-- > 0 && ++at[i] == s.out[i]) at[i] = 0;
      image += i == SIZE_MAX;
    }
  }

  void gather(float* tile, const float* x, int64_t row, int64_t rows, int64_t group,
              const Columns& part) const {
    each_run(row, rows, group, part, [=](int64_t cell, int64_t offset, int64_t length) {
      if (offset < 0)
        std::fill_n(tile + cell, length, 0.f);
      else if (length <= 4)  // the tile and every buffer have room to spare at the end
        std::memcpy(tile + cell, x + offset, 4 * sizeof(float));
      else
        std::memcpy(tile + cell, x + offset, length * sizeof(float));
    });
  }
};

constexpr int64_t kTile = kRows * kColumns + 16;

void multiply(const simd::Product& product) { simd::loops<simd::ProductLoops>().multiply(product); }

void forward(const Tiling& t, const Call& call, const float* bias) {
  const int64_t total = t.batch * t.positions, stride = t.groups * t.out;
  parallel_for(ceil_div(total, kRows) * t.groups, kSerialWork, [&](int64_t task, int thread) {
    const int64_t group = task % t.groups, row = task / t.groups * kRows;
    const int64_t rows = std::min(kRows, total - row);
    float *tile = call.temporary(0) + thread * kTile,
          *y = call.out(0) + row * stride + group * t.out;
    for (int64_t r = 0; bias && r < rows; ++r)
      std::copy_n(bias + group * t.out, t.out, y + r * stride);
    for (const Columns& part : t.columns) {
      t.gather(tile, call.in(0), row, rows, group, part);
      multiply({tile, call.in(1) + (group * t.taps * t.in + t.first(part)) * t.out, y, rows, t.out,
                part.width(), part.width(), 1, t.out, stride, bias || t.first(part) > 0});
    }
  });
}

// Windows overlap, so a task owns whole images of one group.
void backward_data(const Tiling& t, const Call& call, int64_t threads) {
  const int64_t stride = t.groups * t.out, depth = t.taps * t.in;
  const int64_t shares = std::min(t.batch, threads);
  float* dx = call.out(0);
  zero_bytes(dx, t.batch * t.s.in[0] * t.steps[0] * sizeof(float));
  parallel_for(shares * t.groups, kSerialWork, [&](int64_t task, int thread) {
    const int64_t group = task % t.groups, share = task / t.groups;
    const int64_t end = t.batch * (share + 1) / shares * t.positions;
    float* tile = call.temporary(0) + thread * kTile;
    for (int64_t row = t.batch * share / shares * t.positions; row < end; row += kRows)
      for (const Columns& part : t.columns) {
        const int64_t rows = std::min(kRows, end - row);
        multiply({call.in(0) + row * stride + group * t.out,
                  call.in(1) + group * t.out * depth + t.first(part), tile, rows, part.width(),
                  t.out, stride, 1, depth, part.width(), false});
        t.each_run(row, rows, group, part, [=](int64_t cell, int64_t offset, int64_t length) {
          if (offset < 0) return;
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) dx[offset + i] += tile[cell + i];
        });
      }
  });
}

// Each share of the positions sums into its own copy of the gradient.
void backward_weights(const Tiling& t, const Call& call, int64_t shares, size_t copies) {
  const int64_t total = t.batch * t.positions, stride = t.groups * t.out, depth = t.taps * t.in;
  const int64_t parts = t.columns.size();
  float* sums = shares == 1 ? call.out(0) : call.temporary(copies);
  parallel_for(shares * t.groups * parts, kSerialWork, [&](int64_t task, int thread) {
    const Columns& part = t.columns[task % parts];
    const int64_t group = task / parts % t.groups, share = task / parts / t.groups;
    const int64_t begin = total * share / shares, end = total * (share + 1) / shares;
    float* tile = call.temporary(0) + thread * kTile;
    for (int64_t row = begin; row < end; row += kRows) {
      const int64_t rows = std::min(kRows, end - row);
      t.gather(tile, call.in(0), row, rows, group, part);
      multiply({call.in(1) + row * stride + group * t.out, tile,
                sums + (share * stride + group * t.out) * depth + t.first(part), t.out,
                part.width(), rows, 1, stride, part.width(), depth, row > begin});
    }
  });
  if (shares > 1) sum_parts(call.out(0), sums, shares, stride * depth);
}

}  // namespace

Kernel general_conv(const Conv& c) {
  const Tiling t(c);
  // Forward multiplies by (tap, in) x out; the gradients use out x (tap, in).
  const int64_t depth = t.taps * t.in;
  const Shape strides = c.direction == Direction::forward
                            ? Shape{t.out * depth, 1, t.out, t.in * t.out}
                            : Shape{t.out * depth, depth, 1, t.in};
  Kernel kernel = c.kernel("kancil:tiled", Layout(c.x, Type::f32, Format::channels_last),
                           Layout(c.w, Desc({t.groups, t.out, t.in, t.taps}, Type::f32, strides)),
                           Layout(c.y, Type::f32, Format::channels_last));
  const int64_t threads = c.device.threads;
  kernel.reserve(threads * kTile);
  if (c.direction == Direction::forward) {
    kernel.run = [t, biased = c.biased](const Call& call) {
      forward(t, call, biased ? call.in(2) : nullptr);
    };
  } else if (c.direction == Direction::data) {
    kernel.run = [t, threads](const Call& call) { backward_data(t, call, threads); };
  } else {
    const int64_t tasks = t.groups * t.columns.size(), total = t.batch * t.positions;
    const int64_t shares = tasks >= 16 * threads ? 1 : std::min(ceil_div(total, kRows), threads);
    const size_t copies = kernel.reserve(shares > 1 ? shares * product(c.w) : 0);
    kernel.run = [=](const Call& call) { backward_weights(t, call, shares, copies); };
  }
  return kernel;
}

}  // namespace kancil
