#include "simd/winograd.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// Each transform is along one axis. This one interpolates at 0, 1, -1 and infinity.
struct Two {
  static constexpr int kOut = 2, kIn = 4;
  KANCIL_INLINE static void input(const Vec* d, Vec* v) {
    v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  KANCIL_INLINE static void filter(const Vec* g, Vec* u) {
    const Vec even = 0.5f * (g[0] + g[2]);
    u[0] = g[0], u[1] = even + 0.5f * g[1], u[2] = even - 0.5f * g[1], u[3] = g[2];
  }
  KANCIL_INLINE static void output(const Vec* m, Vec* y) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
  KANCIL_INLINE static void output_adjoint(const Vec* y, Vec* m) {
    m[0] = y[0], m[1] = y[0] + y[1], m[2] = y[0] - y[1], m[3] = y[1];
  }
  KANCIL_INLINE static void filter_adjoint(const Vec* u, Vec* g) {
    const Vec even = 0.5f * (u[1] + u[2]);
    g[0] = u[0] + even, g[1] = 0.5f * (u[1] - u[2]), g[2] = even + u[3];
  }
};

// At 0, a, -a, b, -b and infinity. With a * b near 1 it rounds less than with the usual 1 and 2.
struct Four {
  static constexpr int kOut = 4, kIn = 6;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)),
                         at_b = 1 / (2 * bb * (bb - aa));

  KANCIL_INLINE static void mirrored(Vec even, float factor, Vec odd, Vec* pair) {
    pair[0] = even + factor * odd, pair[1] = even - factor * odd;
  }
  KANCIL_INLINE static void input(const Vec* d, Vec* v) {
    v[0] = aa * bb * d[0] + (d[4] - (aa + bb) * d[2]);
    mirrored(d[4] - bb * d[2], a, d[3] - bb * d[1], v + 1);
    mirrored(d[4] - aa * d[2], b, d[3] - aa * d[1], v + 3);
    v[5] = aa * bb * d[1] + (d[5] - (aa + bb) * d[3]);
  }
  KANCIL_INLINE static void filter(const Vec* g, Vec* u) {
    u[0] = at_0 * g[0];
    mirrored(at_a * (g[0] + aa * g[2]), at_a * a, g[1], u + 1);
    mirrored(at_b * (g[0] + bb * g[2]), at_b * b, g[1], u + 3);
    u[5] = g[2];
  }
  KANCIL_INLINE static void output(const Vec* m, Vec* y) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = aa * a * odd_a + (bb * b * odd_b + m[5]);
  }
  KANCIL_INLINE static void output_adjoint(const Vec* y, Vec* m) {
    m[0] = y[0];
    mirrored(y[0] + aa * y[2], a, y[1] + aa * y[3], m + 1);
    mirrored(y[0] + bb * y[2], b, y[1] + bb * y[3], m + 3);
    m[5] = y[3];
  }
  KANCIL_INLINE static void filter_adjoint(const Vec* u, Vec* g) {
    const Vec even_a = at_a * (u[1] + u[2]), even_b = at_b * (u[3] + u[4]);
    g[0] = at_0 * u[0] + even_a + even_b;
    g[1] = at_a * a * (u[1] - u[2]) + at_b * b * (u[3] - u[4]);
    g[2] = aa * even_a + (bb * even_b + u[5]);
  }
};

// Applies `transform` along both axes, from read(row, column) to write(row, column, vector).
template <int kFrom, int kTo, auto kTransform, class Read, class Write>
KANCIL_INLINE void both_axes(Read read, Write write) {
  Vec half[kTo][kFrom], from[kFrom], to[kTo];
#pragma GCC unroll 6
  for (int i = 0; i < kFrom; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < kFrom; ++j) from[j] = read(i, j);
    kTransform(from, to);
#pragma GCC unroll 6
    for (int j = 0; j < kTo; ++j) half[j][i] = to[j];
  }
#pragma GCC unroll 6
  for (int j = 0; j < kTo; ++j) {
    kTransform(half[j], to);
#pragma GCC unroll 6
    for (int i = 0; i < kTo; ++i) write(i, j, to[i]);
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
  int64_t at(int i, int j) const { return offset + i * row + j * column; }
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
  const int64_t together = s.lanes > 16 ? range.channels : W, row = s.width * s.lanes;
  for (int64_t first = 0; first < range.channels; first += together) {
    int64_t x = range.tile % s.across, y = range.tile / s.across % s.down;
    int64_t image = range.tile / s.across / s.down;
    const int64_t base =
        (range.channel + first) / s.lanes * s.block + (range.channel + first) % s.lanes;
    for (int64_t t = 0; t < range.tiles; ++t) {
      const int64_t top = y * kStep + s.top, left = x * kStep + s.left;
      const unsigned rows = bits_inside(top, kSize, s.height),
                     columns = bits_inside(left, kSize, s.width);
      for (int64_t c = 0; c < together; c += W) {
        const int64_t channel = range.channel + first + c;
        const Tile tile{base + image * s.image + top * row + left * s.lanes + c,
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
[[gnu::flatten]] void to_points(const float* x, const TiledImages& s, const TileRange& range,
                                const Points& p) {
  each_tile<F::kOut, kSize>(
      s, range, p, [x, point = p.point, ahead = p.row](const Tile tile, auto whole) {
        both_axes<kSize, F::kIn, kTransform>(
            [&](int i, int j) {
              if (j < F::kOut) __builtin_prefetch(x + tile.at(i, j) + tile.soon, 0, 2);
              if (whole) return load(x + tile.at(i, j));
              return tile.has(i, j) ? load(x + tile.at(i, j), tile.lanes) : Vec{};
            },
            [&](int i, int j, Vec v) {
              float* to = tile.points + (i * F::kIn + j) * point;
              __builtin_prefetch(to + ahead, 1);
              store(to, v);
            });
      });
}

template <class F>
[[gnu::flatten]] void outputs(const Points& p, const TileRange& range, const TiledImages& s,
                              const Epilogue& epilogue, float* y) {
  const Vec low = splat(epilogue.low), high = splat(epilogue.high);
  each_tile<F::kOut, F::kOut>(
      s, range, p, [=, e = epilogue, point = p.point](const Tile tile, auto whole) {
        const int lanes = whole ? W : tile.lanes;
        const Vec bias = e.bias ? load(e.bias + tile.channel, lanes) : Vec{};
        both_axes<F::kIn, F::kOut, F::output>(
            [&](int i, int j) { return load(tile.points + (i * F::kIn + j) * point); },
            [&](int i, int j, Vec v) {
              if (!whole && !tile.has(i, j)) return;
              __builtin_prefetch(y + tile.at(i, j) + tile.soon, 1, 2);
              if (e.addend) v += load(e.addend + tile.at(i, j), lanes);
              store(y + tile.at(i, j), clip(v + bias, low, high), lanes);
            });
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

constexpr int64_t kFilterBlock = 9 * W * W;

template <class F>
[[gnu::flatten]] void filters(const float* w, const FilterRange& range, bool transposed,
                              const Points& points) {
  const FilterRange r = range;
  const Points p = points;
  Vec turned[9][W];
  for (int64_t row = 0; row < r.rows; row += W)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = (r.row + row) / W, out = (r.column + column) / W;
      const float* block =
          w + (transposed ? in * r.in_vectors + out : out * r.in_vectors + in) * kFilterBlock;
      if (transposed) {
        for (int tap = 0; tap < 9; ++tap) transpose(block + tap * W * W, turned[8 - tap]);
        block = reinterpret_cast<const float*>(turned);
      }
      for (int k = 0; k < W; ++k)
        both_axes<3, F::kIn, F::filter>(
            [&](int i, int j) { return load(block + ((i * 3 + j) * W + k) * W); },
            [&](int i, int j, Vec v) {
              store(p.data + (i * F::kIn + j) * p.point + (row + k) * p.row + column, v);
            });
    }
}

template <class F>
[[gnu::flatten]] void filter_gradients(const Points& points, int64_t copies, int64_t copy_step,
                                       const FilterRange& range, float* dw) {
  const FilterRange r = range;
  const Points p = points;
  for (int64_t row = 0; row < r.rows; ++row)
    for (int64_t column = 0; column < r.columns; column += W) {
      const int64_t in = r.row + row, out = (r.column + column) / W;
      float* to = dw + (out * r.in_vectors + in / W) * kFilterBlock + in % W * W;
      for (int64_t copy = 0; copy < copies; ++copy) {
        const float* from = p.data + copy * copy_step + row * p.row + column;
        both_axes<F::kIn, 3, F::filter_adjoint>(
            [&](int i, int j) { return load(from + (i * F::kIn + j) * p.point); },
            [&](int i, int j, Vec v) {
              float* tap = to + (i * 3 + j) * W * W;
              store(tap, copy ? v + load(tap) : v);
            });
      }
    }
}

template <class F>
constexpr WinogradLoops::Size kSize = {to_points<F, F::kIn, F::input>, outputs<F>, filters<F>,
                                       to_points<F, F::kOut, F::output_adjoint>,
                                       filter_gradients<F>};

}  // namespace

KANCIL_EXPORT_LOOPS(WinogradLoops, kSize<Two>, kSize<Four>)

}  // namespace kancil::simd
