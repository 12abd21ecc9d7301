#include "simd/winograd.h"

#include "simd/interpolation.h"

namespace kancil::simd {
namespace {

// Applies `transform` along both axes, from read(i, j) to write(i, j, vector). Each is called in
// row-major order, and the result is transposed.
template <int kFrom, int kTo, auto kTransform, class Read, class Write>
KANCIL_INLINE void both_axes(Read read, Write write) {
  Vec half[kTo][kFrom], from[kFrom], to[kTo];
#pragma GCC unroll 8
  for (int i = 0; i < kFrom; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kFrom; ++j) from[j] = read(i, j);
    kTransform(from, to);
#pragma GCC unroll 8
    for (int j = 0; j < kTo; ++j) half[j][i] = to[j];
  }
#pragma GCC unroll 8
  for (int j = 0; j < kTo; ++j) {
    kTransform(half[j], to);
#pragma GCC unroll 8
    for (int i = 0; i < kTo; ++i) write(j, i, to[i]);
  }
}

// One vector of channels of one tile.
struct Tile {
  int64_t offset, row, column;  // of its corner, and the steps from there
  unsigned rows, columns;       // a bit for each that is inside the image
  int64_t channel;
  int lanes;
  float* points;
  int64_t soon;  // from this tile to one that comes up shortly
  bool has(int i, int j) const { return rows >> i & columns >> j & 1; }
};

KANCIL_INLINE unsigned bits_inside(int64_t start, int size, int64_t limit) {
  const int64_t first = start < 0 ? least(-start, size) : 0, end = least(size, limit - start);
  return end > first ? (1u << end) - (1u << first) : 0;
}

// Calls body(tile, whole), where `whole` is constant and says that nothing needs masking.
template <int kStep, int kSize, class Body>
KANCIL_INLINE void each_tile(const TiledImages s, const TileRange range, const Points p,
                             Body body) {
  // Channels-last memory is read tile by tile, and blocked memory block by block.
  const int64_t together = s.lanes > 16 ? range.channels : 16, row = s.width * s.lanes;
  const int64_t vector_step = s.lanes == W ? s.block : W;
  for (int64_t first = 0; first < range.channels; first += together) {
    int64_t x = range.tile % s.across, y = range.tile / s.across % s.down;
    int64_t image = range.tile / s.across / s.down;
    const int64_t base =
        (range.channel + first) / s.lanes * s.block + (range.channel + first) % s.lanes;
    for (int64_t t = 0; t < range.tiles; ++t) {
      const int64_t top = y * kStep + s.top, left = x * kStep + s.left;
      const unsigned rows = bits_inside(top, kSize, s.height),
                     columns = bits_inside(left, kSize, s.width);
      for (int64_t c = 0; c < least(together, range.channels - first); c += W) {
        const int64_t channel = range.channel + first + c;
        const Tile tile{base + image * s.image + top * row + left * s.lanes + c / W * vector_step,
                        row,
                        s.lanes,
                        rows,
                        columns,
                        channel,
                        int(least(W, s.channels - channel)),
                        p.data + t * p.row + first + c,
                        kStep * row};
        with_flag((rows & columns) == (1u << kSize) - 1 && tile.lanes == W,
                  [&](auto whole) { body(tile, whole); });
      }
      if (++x < s.across) continue;
      x = 0;
      if (++y == s.down) y = 0, ++image;
    }
  }
}

template <class F, int kSize, auto kTransform>
[[gnu::flatten]] void to_points(const void* data, const TiledImages& s, const TileRange& range,
                                const Points& p) {
  with_type(s.half, [&]<class T>(T) {
    const auto transform = [x = static_cast<const T*>(data), point = p.point, ahead = p.row](
                               const Tile tile, auto whole) {
      Cursor<const T> rows{x + tile.offset, tile.row}, cells;
      Cursor<float> points{tile.points, point};
      both_axes<kSize, F::kIn, kTransform>(
          [&](int i, int j) {
            if (j == 0) cells = {rows.next(), tile.column};
            const T* cell = cells.next();
            if (i >= kSize - F::kOut && j < F::kOut) __builtin_prefetch(cell + tile.soon, 0, 2);
            if (whole) return load(cell);
            return tile.has(i, j) ? load(cell, tile.lanes) : Vec{};
          },
          [&](int, int, Vec v) {
            float* to = points.next();
            __builtin_prefetch(to + ahead, 1);
            store(to, v);
          });
    };
    each_tile<F::kOut, kSize>(s, range, p, transform);
  });
}

template <class F>
[[gnu::flatten]] void outputs(const Points& p, const TileRange& range, const TiledImages& s,
                              const Epilogue& epilogue, void* data) {
  const Vec low = splat(epilogue.low), high = splat(epilogue.high);
  with_type(s.half, [&]<class T>(T) {
    T* y = static_cast<T*>(data);
    const auto transform = [=, e = epilogue, point = p.point](const Tile tile, auto whole) {
      const int lanes = whole ? W : tile.lanes;
      const Vec bias = e.bias ? load(e.bias + tile.channel, lanes) : Vec{};
      Cursor<float> points{tile.points, point};
      Cursor<T> rows{y + tile.offset, tile.row}, cells;
      both_axes<F::kIn, F::kOut, F::output>(
          [&](int, int) { return load(points.next()); },
          [&](int i, int j, Vec v) {
            if (j == 0) cells = {rows.next(), tile.column};
            T* cell = cells.next();
            if (!whole && !tile.has(i, j)) return;
            __builtin_prefetch(cell + tile.soon, 1, 2);
            if (e.addend) v += load(static_cast<const T*>(e.addend) + (cell - y), lanes);
            store(cell, clip(v + bias, low, high), lanes);
          });
    };
    each_tile<F::kOut, F::kOut>(s, range, p, transform);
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

template <class F>
[[gnu::flatten]] void filters(const float* w, const FilterRange& range, bool transposed,
                              const Points& points) {
  const FilterRange r = range;
  const Points p = points;
  constexpr int kArea = F::kTaps * F::kTaps;
  Vec turned[kArea][W];
  for (int64_t row = 0; row < r.rows; row += W)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = (r.row + row) / W, out = (r.column + column) / W;
      const float* block =
          w + (transposed ? in * r.in_vectors + out : out * r.in_vectors + in) * kArea * W * W;
      if (transposed) {
        for (int tap = 0; tap < kArea; ++tap)
          transpose(block + tap * W * W, turned[kArea - 1 - tap]);
        block = reinterpret_cast<const float*>(turned);
      }
      for (int k = 0; k < W; ++k) {
        Cursor<float> to{p.data + (row + k) * p.row + column, p.point};
        both_axes<F::kTaps, F::kIn, F::filter>(
            [&](int i, int j) { return load(block + ((i * F::kTaps + j) * W + k) * W); },
            [&](int, int, Vec v) { store(to.next(), v); });
      }
    }
}

template <class F>
[[gnu::flatten]] void filter_gradients(const Points& points, int64_t copies, int64_t copy_step,
                                       const FilterRange& range, float* dw, bool accumulate) {
  const FilterRange r = range;
  const Points p = points;
  for (int64_t row = 0; row < r.rows; ++row)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = r.row + row, out = (r.column + column) / W;
      float* to = dw + (out * r.in_vectors + in / W) * F::kTaps * F::kTaps * W * W + in % W * W;
      for (int64_t copy = 0; copy < copies; ++copy) {
        Cursor<float> from{p.data + copy * copy_step + row * p.row + column, p.point};
        both_axes<F::kIn, F::kTaps, F::filter_adjoint>(
            [&](int, int) { return load(from.next()); },
            [&](int i, int j, Vec v) {
              float* tap = to + (i * F::kTaps + j) * W * W;
              store(tap, copy || accumulate ? v + load(tap) : v);
            });
      }
    }
}

template <int kOut, int kTaps, class F = Interpolation<kOut, kTaps>>
constexpr WinogradLoops::Size kSize = {to_points<F, F::kIn, F::input>, outputs<F>, filters<F>,
                                       to_points<F, F::kOut, F::output_adjoint>,
                                       filter_gradients<F>};

}  // namespace

KANCIL_EXPORT_LOOPS(WinogradLoops, {{kSize<2, 3>, kSize<2, 5>}, {kSize<4, 3>, kSize<4, 5>}})

}  // namespace kancil::simd
