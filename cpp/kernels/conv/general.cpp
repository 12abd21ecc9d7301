// Convolution as matrix products over im2col tiles that fit in cache, on channels-last tensors.
#include "kernels/conv/conv.h"
#include "simd/im2col.h"
#include "simd/product.h"

namespace kancil {
namespace {

using simd::Run;
constexpr int64_t kRows = 96, kColumns = 256;  // positions and (tap, channel) pairs in a tile
constexpr int64_t kTile = kRows * (kColumns + 32);
constexpr int64_t kLongestGap = 7;  // of rows that cost less to multiply than to skip
constexpr size_t kMostAxes = 10;

const simd::ProductLoops& loops() { return simd::loops<simd::ProductLoops>(); }
const simd::Im2colLoops& moves() { return simd::loops<simd::Im2colLoops>(); }

// Returns the new end of the list.
Run* append(Run* begin, Run* end, Run run) {
  if (end == begin || end[-1].padding != run.padding ||
      (!run.padding && end[-1].offset + end[-1].length != run.offset)) {
    *end = run;
    return end + 1;
  }
  end[-1].length += run.length;
  return end;
}

// Some taps and some of a group's input channels. With several taps it has all the channels.
struct Columns {
  int64_t tap, taps, channel, channels;
  std::vector<Run> runs = {};  // of a window that touches no padding
  int64_t width() const { return taps * channels; }
  // With room for the vector that gathering writes past a row.
  int64_t pitch() const { return pitch_of(width() + 15); }
};

// The windows slide over an "image", and each gives one position of a "map". Those are x and y,
// or if `mirrored`, y and x: at stride 1 a convolution is also the transpose of one whose taps run
// backwards, and that has narrower tiles when y has the fewer channels.
struct Tiling {
  Sliding s;
  int64_t batch, groups, in, out;  // a group's channels in the image and in the map
  int64_t taps, positions;
  Shape steps;                // of the image's spatial axes
  Shape shifts, tap_offsets;  // each tap's distance from its window's start: per axis, and in all
  std::vector<Columns> columns;
  // A weight gradient sums along the rows, so while the map's rows are short its tiles are twice as
  // tall and half as wide.
  int64_t taller;
  bool sparse;  // it pays to look for rows that are all padding

  Tiling(const Conv& c, bool mirrored)
      : s(c.window),
        batch(c.batch),
        groups(c.groups),
        in(c.in_channels / groups),
        out(c.out_channels / groups),
        taps(product(s.kernel)),
        tap_offsets(taps) {
    if (mirrored) {
      std::swap(in, out);
      std::swap(s.in, s.out);
      for (size_t i = 0; i < s.rank(); ++i) s.before[i] = s.reach(i) - 1 - s.before[i];
    }
    positions = product(s.out);
    taller = c.direction == Direction::weights && out <= 128 ? 2 : 1;
    const int64_t widest = kColumns / taller;
    sparse = in >= 32 && s.taps_inside() < 0.7 * taps * positions;
    steps = row_major_strides(s.in);
    for (int64_t& step : steps) step *= groups * in;
    for (int64_t tap = 0; tap < taps; ++tap)
      for (size_t i = 0; i < s.rank(); ++i) {
        const int64_t k = tap / product(s.kernel, i + 1) % s.kernel[i];
        shifts.push_back(k * s.dilation[i]);
        tap_offsets[tap] += shifts.back() * steps[i];
      }
    const int64_t together = ceil_div(taps, ceil_div(taps, std::max<int64_t>(widest / in, 1)));
    for (int64_t channel = 0; channel < in; channel += widest)
      for (int64_t tap = 0; tap < taps; tap += together) {
        Columns part{tap, std::min(together, taps - tap), channel, std::min(widest, in - channel)};
        Run runs[kColumns], *end = runs;
        for (int64_t t = tap; t < tap + part.taps; ++t)
          end = append(runs, end, {tap_offsets[t], part.channels, false});
        part.runs.assign(runs, end);
        columns.push_back(std::move(part));
      }
  }

  int64_t first(const Columns& part) const { return part.tap * in + part.channel; }

  bool in_padding(const int64_t* start, int64_t tap) const {
    bool padding = false;
    for (size_t i = 0; i < s.rank(); ++i)
      padding |= static_cast<uint64_t>(start[i] + shifts[tap * s.rank() + i]) >= uint64_t(s.in[i]);
    return padding;
  }

  bool only_padding(int64_t row, const Columns& part) const {
    const size_t rank = s.rank();
    int64_t start[kMostAxes];
    for (size_t i = rank; i-- > 0; row /= s.out[i])
      start[i] = row % s.out[i] * s.stride[i] - s.before[i];
    for (int64_t tap = part.tap; tap < part.tap + part.taps; ++tap)
      if (!in_padding(start, tap)) return false;
    return true;
  }

  // Calls body(row, rows) on stretches of these rows. It may leave out those that are all padding.
  template <class Body>
  void each_stretch(int64_t row, int64_t end, const Columns& part, Body body) const {
    if (!sparse) return body(row, end - row);
    for (; row < end; ++row) {
      if (only_padding(row, part)) continue;
      const int64_t first = row;
      for (int64_t next = row + 1; next < end && next <= row + kLongestGap + 1; ++next)
        if (!only_padding(next, part)) row = next;
      body(first, row + 1 - first);
    }
  }

  // Calls move(tile row, first window's start in the image, windows) over the rows of a tile.
  // Rows count positions through the whole batch.
  template <class Image, class Move>
  void each_window(float* tile, Image* image, int64_t row, int64_t rows, int64_t group,
                   const Columns& part, Move move) const {
    const size_t rank = s.rank();
    int64_t at[kMostAxes], start[kMostAxes], sample = row;
    for (size_t i = rank; i-- > 0; sample /= s.out[i]) at[i] = sample % s.out[i];
    const size_t last = rank - 1;
    for (int64_t count; rows > 0; rows -= count, tile += count * part.pitch()) {
      int64_t base = sample * s.in[0] * steps[0] + group * in + part.channel;
      bool whole = true, inside = true;
      for (size_t i = 0; i < rank; ++i) {
        start[i] = at[i] * s.stride[i] - s.before[i];
        inside = start[i] >= 0 && start[i] + s.reach(i) <= s.in[i];
        whole &= inside;
        base += start[i] * steps[i];
      }
      // The windows that follow along the last axis have the same runs, until they meet padding.
      const int64_t room = s.in[last] - s.reach(last) - start[last];
      count = inside ? std::min({rows, s.out[last] - at[last], room / s.stride[last] + 1}) : 1;
      const int64_t step = s.stride[last] * steps[last];
      if (whole) {
        const Run* runs = part.runs.data();
        move(tile, image + base, {count, part.pitch(), step, runs, runs + part.runs.size()});
      } else {
        Run runs[kColumns], *end = runs;
        for (int64_t tap = part.tap; tap < part.tap + part.taps; ++tap)
          end = append(runs, end, {base + tap_offsets[tap], part.channels, in_padding(start, tap)});
        move(tile, image, {count, part.pitch(), step, runs, end});
      }
      at[last] += count - 1;
      size_t i = rank;
      while (i-- > 0 && ++at[i] == s.out[i]) at[i] = 0;
      sample += i == SIZE_MAX;
    }
  }

  // Fills a tile. Returns a guess at the image's memory that the next rows are the first to read.
  simd::Region gather(float* tile, const float* image, int64_t row, int64_t rows, int64_t group,
                      const Columns& part) const {
    simd::Region next;
    each_window(tile, image, row, rows, group, part,
                [&](float* to, const float* from, const simd::Windows& w) {
                  moves().gather(to, from, w);
                  next = {from + w.end[-1].offset + w.count * w.step,
                          std::min(w.end[-1].length, w.step), rows, w.step};
                });
    return next;
  }
};

// The positions and the channels of the map that a task makes. Smaller tasks read the weights or
// gather the windows more often, but keep more threads busy.
struct Patch {
  int64_t rows = kRows, width;

  Patch(const Tiling& t, int64_t threads) : width(t.out) {
    const auto time = [&](const Patch& p) {
      return ceil_div(p.tasks(t), threads) * (p.rows + 8) * (p.width + 12);
    };
    Patch p = *this;
    for (p.rows = kRows; p.rows >= 6; p.rows -= 6)
      for (int64_t parts = 1; parts <= std::min(threads, ceil_div(t.out, 16)); ++parts) {
        p.width = std::min(t.out, round_up(ceil_div(t.out, parts), 16));
        if (20 * time(p) < 19 * time(*this)) *this = p;
      }
  }
  int64_t tasks(const Tiling& t) const {
    return ceil_div(t.batch * t.positions, rows) * t.groups * ceil_div(t.out, width);
  }
};

void to_map(const Tiling& t, const Patch& patch, const Call& call, const float* w,
            const float* bias, const std::optional<Epilogue>& epilogue) {
  const int64_t total = t.batch * t.positions, stride = t.groups * t.out;
  const int64_t across = ceil_div(t.out, patch.width);
  parallel_for(patch.tasks(t), kSerialWork, [&](int64_t task, int thread) {
    const int64_t group = task / across % t.groups, row = task / across / t.groups * patch.rows;
    const int64_t rows = std::min(patch.rows, total - row), first = task % across * patch.width;
    const int64_t width = std::min(patch.width, t.out - first), channel = group * t.out + first;
    float *tile = call.temporary(0) + thread * kTile, *y = call.out(0) + row * stride + channel;
    for (int64_t r = 0; bias && r < rows; ++r) std::copy_n(bias + channel, width, y + r * stride);
    for (int64_t r = 0; !bias && t.sparse && r < rows; ++r) std::fill_n(y + r * stride, width, 0.f);
    for (const Columns& part : t.columns)
      t.each_stretch(row, row + rows, part, [&](int64_t at, int64_t count) {
        t.each_window(tile, call.in(0), at, count, group, part, moves().gather);
        loops().multiply({tile, w + (group * t.taps * t.in + t.first(part)) * t.out + first,
                          y + (at - row) * stride, count, width, part.width(), part.pitch(), 1,
                          t.out, stride, bias || t.sparse || t.first(part) > 0});
      });
    if (epilogue) (*epilogue)(call, y - call.out(0), width, rows, stride);
  });
}

// Windows overlap, so a task owns whole images of one group.
void to_image(const Tiling& t, const Call& call, const float* w, const float* bias,
              const std::optional<Epilogue>& epilogue, int64_t threads) {
  const int64_t stride = t.groups * t.out, depth = t.taps * t.in, channels = t.groups * t.in;
  const int64_t shares = std::min(t.batch, threads), cells = t.batch * product(t.s.in);
  float* image = call.out(0);
  if (bias)
    parallel_for(cells, channels,
                 [&](int64_t i, int) { std::copy_n(bias, channels, image + i * channels); });
  else
    zero_bytes(image, cells * channels * sizeof(float));
  parallel_for(shares * t.groups, kSerialWork, [&](int64_t task, int thread) {
    const int64_t group = task % t.groups, share = task / t.groups;
    const int64_t end = t.batch * (share + 1) / shares * t.positions;
    float* tile = call.temporary(0) + thread * kTile;
    for (int64_t row = t.batch * share / shares * t.positions; row < end; row += kRows)
      for (const Columns& part : t.columns)
        t.each_stretch(row, std::min(row + kRows, end), part, [&](int64_t at, int64_t count) {
          loops().multiply({call.in(0) + at * stride + group * t.out,
                            w + group * t.out * depth + t.first(part), tile, count, part.width(),
                            t.out, stride, 1, depth, part.pitch(), false});
          t.each_window(tile, image, at, count, group, part, moves().scatter);
        });
    const int64_t first = t.batch * share / shares * product(t.s.in);
    const int64_t count = t.batch * (share + 1) / shares * product(t.s.in) - first;
    if (epilogue) (*epilogue)(call, first* channels + group * t.in, t.in, count, channels);
  });
}

// Each share of the positions sums into its own copy of the gradient.
void to_weights(const Tiling& t, const Call& call, float* dw, size_t image, int64_t shares,
                size_t copies) {
  const int64_t total = t.batch * t.positions, stride = t.groups * t.out, depth = t.taps * t.in;
  const int64_t parts = t.columns.size(), rows = t.taller * kRows;
  float* sums = shares == 1 ? dw : call.temporary(copies);
  parallel_for(shares * t.groups * parts, kSerialWork, [&](int64_t task, int thread) {
    const Columns& part = t.columns[task % parts];
    const int64_t group = task / parts % t.groups, share = task / parts / t.groups;
    const int64_t begin = total * share / shares, end = total * (share + 1) / shares;
    float* tile = call.temporary(0) + thread * kTile;
    float* block = sums + (share * stride + group * t.out) * depth + t.first(part);
    bool started = false;
    for (int64_t row = begin; row < end; row += rows)
      t.each_stretch(row, std::min(row + rows, end), part, [&](int64_t at, int64_t count) {
        const simd::Region windows = t.gather(tile, call.in(image), at, count, group, part);
        const float* map = call.in(1 - image) + at * stride + group * t.out;
        simd::Product p{map, tile,   block,        t.out, part.width(), count,
                        1,   stride, part.pitch(), depth, started};
        p.later[0] = {map + count * stride, t.out, count, stride}, p.later[1] = windows;
        loops().multiply(p);
        started = true;
      });
    for (int64_t r = 0; !started && r < t.out; ++r)
      std::fill_n(block + r * depth, part.width(), 0.f);
  });
  if (shares > 1) sum_parts(dw, sums, shares, stride * depth);
}

// Moving a tile's cell costs about as much as a few dozen multiply-adds, and starting a run more.
double cost(const Conv& c, bool mirrored) {
  const int64_t vector = machine().lanes, taps = product(c.window.kernel);
  const int64_t in = (mirrored ? c.out_channels : c.in_channels) / c.groups;
  const int64_t out = (mirrored ? c.in_channels : c.out_channels) / c.groups;
  const bool gives_map = c.direction == (mirrored ? Direction::data : Direction::forward);
  const bool adjacent = c.groups == 1 && c.window.dilation.back() == 1;
  const double products =
      gives_map ? taps * in * round_up(out, vector) : round_up(taps * in, vector) * out;
  const double runs = 5 + (adjacent ? taps / c.window.kernel.back() : taps);
  return c.batch * c.groups * product(mirrored ? c.window.in : c.window.out) *
         (1.15 * products + vector * (taps * in + 24 * runs));
}

bool mirrors(const Conv& c) {
  return product(c.window.stride) == 1 && cost(c, true) < 0.8 * cost(c, false);
}

Kernel make(const Conv& c, bool mirrored) {
  const bool gives_map = c.direction == (mirrored ? Direction::data : Direction::forward);
  const Tiling t(c, mirrored);
  // The weights are (tap, in) x out for making a map, and otherwise out x (tap, in).
  const int64_t depth = t.taps * t.in;
  Shape dims = {t.groups, t.out, t.in, t.taps}, strides = {t.out * depth, depth, 1, t.in};
  if (gives_map) strides = {t.out * depth, 1, t.out, t.in * t.out};
  if (mirrored) std::swap(dims[1], dims[2]), std::swap(strides[1], strides[2]);
  Kernel kernel = c.kernel("kancil:tiled", Layout(c.x, Type::f32, Format::channels_last),
                           Layout(c.w, Desc(dims, Type::f32, strides)),
                           Layout(c.y, Type::f32, Format::channels_last));
  const int64_t threads = c.device.threads;
  kernel.reserve(threads * kTile);
  const size_t flipped = kernel.reserve(mirrored ? product(c.w) : 0);
  const auto flip = [count = product(c.w), taps = t.taps, run = strides[3]](float* to,
                                                                            const float* from) {
    parallel_for(count / run, run, [=](int64_t i, int) {
      std::copy_n(from + i * run, run, to + (i + taps - 1 - 2 * (i % taps)) * run);
    });
    return to;
  };
  if (c.direction != Direction::weights) {
    const auto epilogue = Epilogue::take(c.problem, kernel);
    const Patch patch(t, threads);
    kernel.run = [=, biased = c.biased](const Call& call) {
      const float* bias = biased ? call.in(2) : nullptr;
      const float* w = mirrored ? flip(call.temporary(flipped), call.in(1)) : call.in(1);
      gives_map ? to_map(t, patch, call, w, bias, epilogue)
                : to_image(t, call, w, bias, epilogue, threads);
    };
    return kernel;
  }
  const int64_t tasks = t.groups * t.columns.size(), total = t.batch * t.positions;
  // Large copies are made only as far as the threads need tasks.
  const int64_t affordable = (product(c.x) + product(c.y) + (threads << 20)) / product(c.w);
  const int64_t most = std::min(threads, std::max(affordable, ceil_div(4 * threads, tasks)));
  const int64_t shares = tasks >= 16 * threads ? 1 : std::min(ceil_div(total, kRows), most);
  const size_t copies = kernel.reserve(shares > 1 ? shares * product(c.w) : 0);
  kernel.run = [=](const Call& call) {
    float* dw = mirrored ? call.temporary(flipped) : call.out(0);
    to_weights(t, call, dw, mirrored, shares, copies);
    if (mirrored) flip(call.out(0), dw);
  };
  return kernel;
}

}  // namespace

Offer general_conv(const Conv& c) {
  const bool mirrored = mirrors(c);
  // It stores float32, which costs memory. So in bfloat16 it must win as if that were fast
  // everywhere.
  const double handicap = c.half() ? 2 / machine().bf16_speed : 1;
  // Making an image has a task for each sample and group, which may leave threads idle.
  const int64_t threads = c.device.threads;
  const bool gives_image = c.direction == (mirrored ? Direction::forward : Direction::data);
  const double idling = gives_image ? 1.0 * threads / std::min(threads, c.batch * c.groups) : 1;
  return {handicap * (idling * cost(c, mirrored) + machine().reorder_cost(product(c.w))),
          Layout(c.x, Type::f32, Format::channels_last),
          Layout(c.y, Type::f32, Format::channels_last), Kernel::Form::interpreted,
          [=, &c] { return make(c, mirrored); }};
}

}  // namespace kancil
