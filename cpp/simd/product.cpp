#include "simd/product.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// The most rows of a tile of so many vectors that leave registers for a row of b.
constexpr int kWidest = 4;
constexpr int tallest(int wide) {
  constexpr int kOf16[] = {8, 6, 4, 2}, kOf32[] = {12, 12, 8, 6};
  return (W == 16 ? kOf32 : kOf16)[wide - 1];
}

KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, float) { return sum + a * b; }
#if defined(__AVX512F__)
KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, Half) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

// Without arithmetic, which would flush a pair that looks like a denormal float.
KANCIL_INLINE Vec spread(const float* word) {
  return Vec(*reinterpret_cast<const int32_t*>(word) + Ints{});
}

// A tile's place in a product. At each k it fetches a cache line at `next`, and moves that on.
struct Tile {
  const float *a, *b, *bias;
  int64_t at;  // in c
  int last;    // the lanes of its last vector
  const char* next;
  int64_t next_step;
};

// The microkernel: a tile of c in registers.
template <int kRows, int kWide, bool kWhole, class Operand>
[[gnu::noinline]] void tile(const Product& p, const Tile& t) {
  const auto lanes = [last = t.last](int v) {
    return kWhole || v < kWide - 1 ? W : last & (W - 1);
  };
  Vec sums[kRows][kWide];
  const auto each = [&]<class T>(T, const float* data, auto body) {
    Cursor<T> rows{reinterpret_cast<T*>(const_cast<float*>(data)) + t.at, p.c_row};
    const int64_t c_vector = p.c_vector;
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      T* row = rows.next();
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) body(sums[r][v], row + v * c_vector, lanes(v));
    }
  };
  with_type(p.half, [&]<class T>(T) {
    each(T{}, p.c, [](Vec&, T* cell, int) { __builtin_prefetch(cell, 1); });
  });
#pragma GCC unroll 4
  for (int v = 0; v < kWide; ++v) {
    const Vec bias = t.bias ? load(t.bias + v * W, lanes(v)) : Vec{};
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) sums[r][v] = bias;
  }
  // Two pointers share their rows' offsets, since there are too few registers for one each.
  constexpr int kFirst = kRows > 4 ? (kRows + 1) / 2 : kRows;
  const int64_t a_row = p.a_row, a_column = p.a_column, b_row = p.b_row, b_vector = p.b_vector;
  const int64_t next_step = t.next_step;
  const char* next = t.next;
  int64_t group = 0;
  do {
    const float *upper = t.a + group * p.a_group, *lower = upper + kFirst * a_row;
    const float* b = t.b + group * p.b_group;
    int64_t k = p.k;
    do {
      asm("" : "+r"(upper), "+r"(b));
      if (kFirst < kRows) asm("" : "+r"(lower));
      __builtin_prefetch(next, 0, 2);
      Vec right[kWide];
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) right[v] = load(b + v * b_vector, lanes(v));
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vec left = spread((r < kFirst ? upper : lower) + r % kFirst * a_row);
#pragma GCC unroll 4
        for (int v = 0; v < kWide; ++v)
          sums[r][v] = multiply_add(sums[r][v], left, right[v], Operand{});
      }
      upper += a_column, lower += a_column, b += b_row, next += next_step;
    } while (--k > 0);
  } while (++group < p.groups);
  with_type(p.half, [&]<class T>(T) {
    if (p.addend) each(T{}, p.addend, [](Vec& sum, T* cell, int n) { sum += load(cell, n); });
    if (p.low != -kInf || p.high != kInf) {
      const Vec low = splat(p.low), high = splat(p.high);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kWide; ++i)
        sums[i / kWide][i % kWide] = clip(sums[i / kWide][i % kWide], low, high);
    }
    each(T{}, p.c, [](Vec& sum, T* cell, int n) { store(cell, sum, n); });
  });
}

// Deals a product's regions out to its tiles, so that they are fetched at an even pace.
class Fetcher {
 public:
  Fetcher(const Product& p, int64_t tiles) : steps_(p.groups * p.k), idle_(p.a) {
    const Region regions[] = {p.next_count ? Region{p.next, p.next_count} : p.later[0], p.later[1]};
    const int64_t first = regions[0].count * regions[0].rows;
    const int64_t total = first + regions[1].count * regions[1].rows;
    if (total == 0) return;
    const int64_t share = first < total ? (tiles * first + total / 2) / total : tiles;
    walks_[0] = walk(regions[0], share), walks_[1] = walk(regions[1], tiles - walks_[0].tiles);
  }

  KANCIL_INLINE void deal(Tile& t) {
    Walk& w = walks_[walks_[0].tiles == 0];
    if (w.tiles == 0) return void((t.next = reinterpret_cast<const char*>(idle_), t.next_step = 0));
    t.next = w.at, t.next_step = w.step;
    w.at += w.tile_step, --w.tiles;
  }

 private:
  struct Walk {
    const char* at;
    int64_t tiles, tile_step, step;  // in bytes
  };

  // A tile takes a stretch of the only row, or a whole row, or a cache line of each row.
  Walk walk(Region r, int64_t tiles) const {
    const char* at = reinterpret_cast<const char*>(r.first);
    if (r.count * r.rows == 0 || tiles == 0) return {};
    if (r.rows == 1 || r.pitch == r.count) {
      const int64_t step = least((4 * r.count * r.rows - 1) / (tiles * steps_) + 1, 64);
      return {at, least(tiles, (4 * r.count * r.rows - 1) / (step * steps_) + 1), step * steps_,
              step};
    }
    if (r.rows <= tiles) return {at, r.rows, 4 * r.pitch, least(4 * r.count / steps_ + 1, 64)};
    return {at, least(tiles, (r.count + 15) / 16 + (r.pitch % 16 > 0)), 64, 4 * r.pitch};
  }

  int64_t steps_;
  const float* idle_;
  Walk walks_[2] = {};
};

// Panels of near-equal widths, each in tiles of near-equal heights.
void multiply(const Product& given) {
  if (given.m <= 0 || given.n <= 0) return;
  Product p = given;
  if (p.accumulate) p.addend = p.c;
  if (!p.b_vector) p.b_vector = W;
  if (!p.c_vector) p.c_vector = W;
  const uint32_t m = p.m, vectors = (p.n + W - 1) / W;
  // With 16 registers, a panel of one vector would wait for its loads, so one of three takes it.
  const uint32_t panels = W == 16 || m <= 2            ? (vectors + 3) / 4
                          : m <= 4 || m == 7 || m == 8 ? (vectors + 2) / 3
                                                       : vectors / 2 + (vectors == 1);
  const uint32_t narrow = vectors / panels, broad = vectors % panels;
  const auto tiles_of = [m](int wide) {
    uint32_t tiles;
    with_count<kWidest>(wide, [&](auto w) { tiles = (m - 1) / tallest(w.value) + 1; });
    return tiles;
  };
  Fetcher fetcher(p, int64_t{panels} * tiles_of(narrow));
  for (int64_t panel = 0, vector = 0; panel < panels; vector += narrow + (panel++ < broad))
    with_count<kWidest>(narrow + (panel < broad), [&](auto wide) {
      const int last = least(p.n - (vector + wide.value - 1) * W, W);
      const uint32_t tiles = tiles_of(wide.value), rows = m / tiles, tall = m % tiles;
      Tile t{p.a,
             p.b + vector * p.b_vector,
             p.bias ? p.bias + vector * W : nullptr,
             vector * p.c_vector,
             last,
             nullptr,
             0};
      for (uint32_t i = 0; i < tiles; ++i)
        with_count<tallest(wide.value)>(rows + (i < tall), [&](auto count) {
          fetcher.deal(t);
          with_flag(last == W, [&](auto whole) {
            with_type(p.paired, [&]<class T>(T) {
              tile<count.value, wide.value, decltype(whole){}, T>(p, t);
            });
          });
          t.a += count.value * p.a_row, t.at += count.value * p.c_row;
        });
    });
}

template <int kRows, int kColumns>
[[gnu::noinline, gnu::flatten]] void dot_block(const Product& p, int64_t row, int64_t column) {
  const int64_t a_row = p.a_row, b_row = p.b_row;
  const float *a = p.a + row * a_row, *b = p.b + column * b_row;
  Vec sums[kRows][kColumns] = {};
  each_vector(p.k, [&](int64_t k, int n) {
    Vec left[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) left[r] = load(a + r * a_row + k, n);
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      Vec right = load(b + c * b_row + k, n);
      asm("" : "+v"(right));
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][c] += left[r] * right;
    }
  });
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int r = i / kColumns, c = i % kColumns;
    const int64_t at = (row + r) * p.c_row + column + c;
    const float sum =
        total(sums[r][c]) + (p.addend ? p.addend[at] : 0) + (p.bias ? p.bias[column + c] : 0);
    p.c[at] = sum < p.low ? p.low : sum > p.high ? p.high : sum;
  }
}

// The inner loop is over the thin side, which stays in cache.
void dots(const Product& p) {
  const auto block = [&](int64_t row, int64_t column) {
    with_count<3>(p.m - row, [&](auto rows) {
      with_count<4>(p.n - column,
                    [&](auto columns) { dot_block<rows.value, columns.value>(p, row, column); });
    });
  };
  if (p.m < p.n)
    for (int64_t column = 0; column < p.n; column += 4)
      for (int64_t row = 0; row < p.m; row += 3) block(row, column);
  else
    for (int64_t row = 0; row < p.m; row += 3)
      for (int64_t column = 0; column < p.n; column += 4) block(row, column);
}

// Rows are taken a few at a time, so that both sides move whole cache lines.
[[gnu::flatten]] void pack(const Packing& packing) {
  constexpr int kTogether = 8;
  with_type(packing.half, [p = packing]<class T>(T) {
    for (int64_t top = 0; top < p.rows; top += kTogether) {
      const T* from = static_cast<const T*>(p.from) + top * p.from_row;
      float* to = p.to + top * p.to_row;
      with_flag(p.rows - top >= kTogether, [&](auto whole) {
        each_vector(p.width, [&](int64_t, int n) {
          Cursor<const T> in{from, p.from_row};
          Cursor<float> out{to, p.to_row};
          for (int i = 0; i < (whole ? kTogether : p.rows - top); ++i)
            store(out.next(), load(in.next(), n));
          from += p.from_vector, to += p.to_vector;
        });
      });
    }
  });
}

// Transposes W vectors, by swapping ever smaller squares across the diagonal.
template <int kSide = W / 2>
KANCIL_INLINE void turn(Vec (&rows)[W]) {
  Ints upper, lower;
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) {
    upper[i] = i & kSide ? W + i - kSide : i;
    lower[i] = i & kSide ? W + i : i + kSide;
  }
#pragma GCC unroll 16
  for (int r = 0; r < W; ++r) {
    if (r & kSide) continue;
    const Vec a = rows[r], b = rows[r + kSide];
    rows[r] = __builtin_shuffle(a, b, upper), rows[r + kSide] = __builtin_shuffle(a, b, lower);
  }
  if constexpr (kSide > 1) turn<kSide / 2>(rows);
}

[[gnu::flatten]] void pack_turned(const Packing& packing) {
  with_type(packing.half, [p = packing]<class T>(T) {
    for (int64_t top = 0; top < p.rows; top += W) {
      const T* from = static_cast<const T*>(p.from) + top * p.from_row;
      Cursor<float> out{p.to + top / W * p.to_vector, p.to_row};
      with_flag(p.rows - top >= W, [&](auto whole) {
        each_vector(p.width, [&](int64_t, int n) {
          Cursor<const T> in{from, p.from_row};
          Vec square[W];
#pragma GCC unroll 16
          for (int i = 0; i < W; ++i) {
            const T* row = in.next();
            __builtin_prefetch(row + W * p.from_row, 0, 2);
            square[i] = whole || top + i < p.rows ? load(row, n) : Vec{};
          }
          turn(square);
#pragma GCC unroll 16
          for (int i = 0; i < W; ++i)
            if (i < n) store(out.next(), square[i]);
          from += p.from_vector;
        });
      });
    }
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(ProductLoops, multiply, dots, pack, pack_turned)

}  // namespace kancil::simd
