#include "simd/winograd.h"

#include "simd/interpolation.h"

namespace kancil::simd {
namespace {

// Applies `transform` along kAxes axes, from read(i, j) to write(i, j, vector). Each is called in
// row-major order. With two axes the result is transposed, and with one, i is 0.
template <int kAxes, int kFrom, int kTo, auto kTransform, class Read, class Write>
KANCIL_INLINE void along(Read read, Write write) {
  constexpr int kLines = kAxes == 2 ? kFrom : 1;
  Vec half[kTo][kLines], from[kFrom], to[kTo];
#pragma GCC unroll 12
  for (int i = 0; i < kLines; ++i) {
#pragma GCC unroll 12
    for (int j = 0; j < kFrom; ++j) from[j] = read(i, j);
    kTransform(from, to);
#pragma GCC unroll 12
    for (int j = 0; j < kTo; ++j) half[j][i] = to[j];
  }
#pragma GCC unroll 12
  for (int j = 0; j < kTo; ++j) {
    if constexpr (kAxes == 1) {
      write(0, j, half[j][0]);
    } else {
      kTransform(half[j], to);
#pragma GCC unroll 12
      for (int i = 0; i < kTo; ++i) write(j, i, to[i]);
    }
  }
}

// A tile's corner, and a bit for each of its rows and columns that is inside the tensor.
struct Place {
  int64_t offset;
  unsigned rows, columns;
};

KANCIL_INLINE unsigned bits_inside(int64_t start, int64_t step, int cells, int64_t size) {
  if (start >= 0 && start + (cells - 1) * step < size) return (1u << cells) - 1;
  unsigned bits = 0;
  for (int i = 0; i < cells; ++i)
    bits |= unsigned(uint64_t(start + i * step) < uint64_t(size)) << i;
  return bits;
}

// The tiles of one axis, in order.
struct Counter {
  const TiledAxis& axis;
  int64_t tile, residue, origin;

  KANCIL_INLINE Counter(const TiledAxis& axis, int64_t& index)
      : axis(axis),
        tile(index % axis.tiles),
        residue(tile % axis.spread),
        origin(residue + (tile - residue) * axis.side) {
    index /= axis.tiles;
  }
  // False if it starts again.
  KANCIL_INLINE bool next() {
    if (++tile == axis.tiles) return tile = residue = origin = 0, false;
    ++origin;
    if (++residue == axis.spread) residue = 0, origin += axis.spread * (axis.side - 1);
    return true;
  }
};

// The places of `count` tiles of the range from its row `first`, which have `cells` a side.
[[gnu::noinline]] void locate(const TiledImages& s, const TileRange& range, const int64_t* start,
                              int64_t first, int64_t count, int cells, Place* places) {
  const auto& [depth, height, width] = s.axes;
  const auto bits = [cells](const TiledAxis& axis, int64_t at) {
    return bits_inside(at, axis.scale * axis.spread, axis.side > 1 ? cells : 1, axis.size);
  };
  int64_t slice = (range.row + first) / range.columns, column = (range.row + first) % range.columns;
  for (int64_t taken; count > 0; count -= taken, ++slice, column = 0) {
    taken = least(count, range.columns - column);
    int64_t image = range.column + column;
    Counter x(width, image), y(height, image), z(depth, image);
    for (int64_t i = 0; i < taken; ++i) {
      const int64_t front = depth.scale * (z.origin + slice * depth.spread) + start[0];
      const int64_t top = height.scale * y.origin + start[1];
      const int64_t left = width.scale * x.origin + start[2];
      const unsigned rows = front >= 0 && front < depth.size ? bits(height, top) : 0;
      const int64_t offset =
          image * s.image + front * depth.stride + top * height.stride + left * width.stride;
      *places++ = width.side > 1 ? Place{offset, rows, bits(width, left)}
                                 : Place{offset, bits(width, left), rows};
      if (!x.next() && !y.next() && !z.next()) ++image;
    }
  }
}

// One vector of channels of one tile.
struct Tile : Place {
  int64_t row, column;  // the steps between its cells
  int64_t channel;
  int lanes;
  float* points;
  bool has(int i, int j) const { return rows >> i & columns >> j & 1; }
};

// Calls body(tile, whole), where `whole` is constant and says that nothing needs masking.
template <int kAxes, int kCells, class Body>
KANCIL_INLINE void each_tile(const TiledImages& s, const TileRange range, const int64_t* start,
                             const Points p, Body body) {
  constexpr int kPlaces = 128;
  constexpr unsigned kColumns = (1u << kCells) - 1, kRows = kAxes == 2 ? kColumns : 1;
  const auto step = [](const TiledAxis& axis) { return axis.stride * axis.scale * axis.spread; };
  const int64_t row = step(s.axes[1]), column = s.axes[2].side > 1 ? step(s.axes[2]) : row;
  // Channels-last memory is read tile by tile, and blocked memory block by block.
  const int64_t together = s.lanes >= s.channels ? range.channels : W, channels = s.channels;
  Place places[kPlaces];
  for (int64_t done = 0; done < range.rows; done += kPlaces) {
    const int64_t count = least(kPlaces, range.rows - done);
    locate(s, range, start, done, count, kCells, places);
    for (int64_t first = 0; first < range.channels; first += together) {
      const int64_t channel = range.channel + first;
      const int64_t base = channel / s.lanes * s.block + channel % s.lanes;
      for (int64_t t = 0; t < count; ++t) {
        const auto [offset, rows, columns] = places[t];
        for (int64_t c = 0; c < together; c += W) {
          const Tile tile{{base + offset + c, rows, columns},
                          row,
                          column,
                          channel + c,
                          int(least(W, channels - channel - c)),
                          p.data + (done + t) * p.row + first + c};
          with_flag(rows == kRows && columns == kColumns && tile.lanes == W,
                    [&](auto whole) { body(tile, whole); });
        }
      }
    }
  }
}

// Tiles of kCells a side, of which the next tile shares all but kSide.
template <int kAxes, int kSide, int kCells, int kPoints, auto kTransform>
[[gnu::flatten]] void to_points(const void* data, const TiledImages& s, const TileRange& range,
                                const int64_t* start, const Points& p) {
  with_type(s.half, [&]<class T>(T) {
    const auto transform = [x = static_cast<const T*>(data), point = p.point, ahead = p.row,
                            soon = s.soon](const Tile tile, auto whole) {
      Cursor<const T> rows{x + tile.offset, tile.row}, cells;
      Cursor<float> points{tile.points, point};
      along<kAxes, kCells, kPoints, kTransform>(
          [&](int i, int j) {
            if (j == 0) cells = {rows.next(), tile.column};
            const T* cell = cells.next();
            if (j < kSide) __builtin_prefetch(cell + soon, 0, 2);
            if (whole) return load(cell);
            return tile.has(i, j) ? load(cell, tile.lanes) : Vec{};
          },
          [&](int, int, Vec v) {
            float* to = points.next();
            __builtin_prefetch(to + ahead, 1);
            store(to, v);
          });
    };
    each_tile<kAxes, kCells>(s, range, start, p, transform);
  });
}

template <int kAxes, int kSide, int kPoints, class F>
[[gnu::flatten]] void outputs(const Points& p, const TileRange& range, const int64_t* start,
                              const TiledImages& s, const Epilogue& epilogue, void* data) {
  const Vec low = splat(epilogue.low), high = splat(epilogue.high);
  with_type(s.half, [&]<class T>(T) {
    T* y = static_cast<T*>(data);
    const auto transform = [=, e = epilogue, point = p.point, soon = s.soon](const Tile tile,
                                                                             auto whole) {
      const int lanes = whole ? W : tile.lanes;
      const Vec bias = e.bias ? load(e.bias + tile.channel, lanes) : Vec{};
      Cursor<float> points{tile.points, point};
      Cursor<T> rows{y + tile.offset, tile.row}, cells;
      along<kAxes, kPoints, kSide, F::template collect<kSide, false>>(
          [&](int, int) { return load(points.next()); },
          [&](int i, int j, Vec v) {
            if (j == 0) cells = {rows.next(), tile.column};
            T* cell = cells.next();
            if (!whole && !tile.has(i, j)) return;
            __builtin_prefetch(cell + soon, 1, 2);
            if (e.addend) v += load(static_cast<const T*>(e.addend) + (cell - y), lanes);
            store(cell, clip(v + bias, low, high), lanes);
          });
    };
    each_tile<kAxes, kSide>(s, range, start, p, transform);
  });
}

// Each round interleaves the first half of the rows with the second.
KANCIL_INLINE void transpose(const float* from, Vec* rows) {
  Ints low, high;
  for (int i = 0; i < W; ++i) low[i] = i / 2 + i % 2 * W, high[i] = low[i] + W / 2;
  Vec now[W], next[W];
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) now[i] = load(from + i * W);
#pragma GCC unroll 4
  for (int round = 1; round < W; round *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < W; ++i)
      next[i] = __builtin_shuffle(now[i / 2], now[i / 2 + W / 2], i % 2 ? high : low);
#pragma GCC unroll 16
    for (int i = 0; i < W; ++i) now[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) rows[i] = now[i];
}

template <int kAxes, int kTaps, int kPoints, class F>
[[gnu::flatten]] void filters(const float* w, const FilterRange& range, bool transposed,
                              const Points& points) {
  const FilterRange r = range;
  const Points p = points;
  constexpr int kArea = kAxes == 2 ? kTaps * kTaps : kTaps;
  static const Vec kZeros[W] = {};
  Vec turned[kArea][W];
  for (int64_t row = 0; row < r.rows; row += W)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = (r.row + row) / W, out = (r.column + column) / W;
      const float* block =
          w + (transposed ? in * r.in_vectors + out : out * r.in_vectors + in) * r.taps * W * W;
      const float* taps[kArea];
      for (int i = 0; i < kArea; ++i) {
        taps[i] = r.tap[i] < 0 ? reinterpret_cast<const float*>(kZeros) : block + r.tap[i] * W * W;
        if (!transposed || r.tap[i] < 0) continue;
        transpose(taps[i], turned[i]);
        taps[i] = reinterpret_cast<const float*>(turned[i]);
      }
      for (int64_t k = 0; k < least(W, r.rows - row); ++k) {
        Cursor<float> to{p.data + (row + k) * p.row + column, p.point};
        along<kAxes, kTaps, kPoints, F::template evaluate<kTaps, true>>(
            [&](int i, int j) { return load(taps[i * kTaps + j] + k * W); },
            [&](int, int, Vec v) { store(to.next(), v); });
      }
    }
}

template <int kAxes, int kTaps, int kPoints, class F>
[[gnu::flatten]] void filter_gradients(const Points& points, const FilterRange& range, float* dw,
                                       bool accumulate) {
  const FilterRange r = range;
  const Points p = points;
  for (int64_t row = 0; row < r.rows; ++row)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = r.row + row, out = (r.column + column) / W;
      float* to = dw + (out * r.in_vectors + in / W) * r.taps * W * W + in % W * W;
      Cursor<float> from{p.data + row * p.row + column, p.point};
      along<kAxes, kPoints, kTaps, F::template collect<kTaps, true>>(
          [&](int, int) { return load(from.next()); },
          [&](int i, int j, Vec v) {
            if (r.tap[i * kTaps + j] < 0) return;
            float* tap = to + r.tap[i * kTaps + j] * W * W;
            store(tap, accumulate ? v + load(tap) : v);
          });
    }
}

template <int kAxes, int kSide, int kTaps, class F = Interpolation<kSide + kTaps - 1>>
constexpr Transforms transforms() {
  constexpr int kPoints = kSide + kTaps - 1;
  if constexpr (kIsa == Isa::baseline)
    return {};
  else
    return {kAxes,
            kSide,
            kTaps,
            to_points<kAxes, kSide, kPoints, kPoints, F::input>,
            outputs<kAxes, kSide, kPoints, F>,
            filters<kAxes, kTaps, kPoints, F>,
            to_points<kAxes, kSide, kSide, kPoints, F::template evaluate<kSide, false>>,
            filter_gradients<kAxes, kTaps, kPoints, F>};
}

}  // namespace

KANCIL_EXPORT_LOOPS(WinogradLoops,
                    {transforms<2, 2, 3>(), transforms<2, 2, 5>(), transforms<2, 4, 2>(),
                     transforms<2, 4, 3>(), transforms<2, 4, 4>(), transforms<2, 4, 5>(),
                     transforms<2, 5, 3>(), transforms<2, 6, 3>(), transforms<1, 6, 2>(),
                     transforms<1, 6, 3>(), transforms<1, 6, 4>(), transforms<1, 6, 5>(),
                     transforms<1, 6, 7>(), transforms<1, 4, 1, Copying<4>>()})

}  // namespace kancil::simd
