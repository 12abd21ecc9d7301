#include "simd/product.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

constexpr int kWidest = 4;  // of a tile, in vectors

// The most rows of a tile of so many vectors that leave registers for a row of b.
constexpr int tallest(int wide) {
  constexpr int kOf16[] = {8, 6, 4, 2}, kOf32[] = {12, 12, 8, 6};
  return (W == 16 ? kOf32 : kOf16)[wide - 1];
}

KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, float) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // With no register to spare, the compiler's own choice of instruction shuffles and spills sums.
  asm volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}
#if defined(__AVX512F__)
KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, Half) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

// Without arithmetic, which would flush a pair that looks like a denormal float.
KANCIL_INLINE Vec spread(const float* word) {
  return Vec(*reinterpret_cast<const int32_t*>(word) + Ints{});
}

// Multiples of a stride, each in a register. The compiler would add them up anew at each use.
template <int kCount>
struct Offsets {
  int64_t bytes[kCount] = {};
  KANCIL_INLINE explicit Offsets(int64_t stride) {
#pragma GCC unroll 8
    for (int i = 1; i < kCount; ++i) {
      int64_t offset = 4 * i * stride;
      asm("" : "+r"(offset));
      bytes[i] = offset;
    }
  }
  KANCIL_INLINE const float* of(const float* first, int i) const {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(first) + bytes[i]);
  }
};

// Memory that `tiles` tiles fetch, a cache line at each step of their sums. All count bytes.
struct Walk {
  const char* at;
  int64_t tiles, tile_step, group_step, step;
};

// A column of tiles, as far as it has come.
struct Panel {
  const float *a, *b, *bias, *addend;
  int64_t b_vector, c_vector;
  int64_t at;                       // in c
  int last;                         // the lanes of its last vector
  Walk *walk, walks[kRegions + 1];  // the last fetches nothing
};

// The microkernel: `count` tiles of c, each summed in registers.
template <int kRows, int kWide, bool kWhole, class Operand>
[[gnu::noinline]] void tiles(const Product& p, Panel& panel, int64_t count) {
  const auto lanes = [last = panel.last](int v) {
    return kWhole || v < kWide - 1 ? W : last & (W - 1);
  };
  const bool clips = p.low != -kInf || p.high != kInf;
  const int64_t a_column = p.a_column, b_row = p.b_row;
  // Two pointers share their rows' offsets if there are too few registers for one each.
  constexpr int kFirst = kRows > 4 ? (kRows + 1) / 2 : kRows;
  const Offsets<kFirst> rows(p.a_row);
  const Offsets<kWide> vectors(panel.b_vector);
  for (; count > 0; --count, panel.a += kRows * p.a_row, panel.at += kRows * p.c_row) {
    Vec sums[kRows][kWide];
    const auto each = [&]<class T>(T, const float* data, auto body) {
      Cursor<T> lines{reinterpret_cast<T*>(const_cast<float*>(data)) + panel.at, p.c_row};
      const int64_t c_vector = panel.c_vector;
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        T* row = lines.next();
#pragma GCC unroll 4
        for (int v = 0; v < kWide; ++v) body(sums[r][v], row + v * c_vector, lanes(v));
      }
    };
    with_flag(W == 16 && p.c_ahead, [&](auto far) {
      constexpr int kNearness = decltype(far){} ? 2 : 3;
      const int64_t size = W == 16 && p.half ? 2 : 4, c_vector = size * panel.c_vector;
      Cursor<char> lines{reinterpret_cast<char*>(p.c + (far ? p.c_ahead : 0)) + size * panel.at,
                         size * p.c_row};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const char* row = lines.next();
#pragma GCC unroll 4
        for (int v = 0; v < kWide; ++v) __builtin_prefetch(row + v * c_vector, 1, kNearness);
      }
    });
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) {
      const Vec bias = panel.bias ? load(panel.bias + v * W, lanes(v)) : Vec{};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) sums[r][v] = bias;
    }
    Walk& walk = *panel.walk;
    const int64_t next_step = walk.step;
    int64_t group = 0;
    do {
      const float *upper = panel.a + group * p.a_group, *b = panel.b + group * p.b_group;
      const float* lower = upper + kFirst * p.a_row;
      const char* next = walk.at + group * walk.group_step;
      int64_t k = p.k;
      const auto step = [&]() __attribute__((always_inline)) {
        __builtin_prefetch(next, 0, 2);
        Vec right[kWide];
#pragma GCC unroll 4
        for (int v = 0; v < kWide; ++v) right[v] = load(vectors.of(b, v), lanes(v));
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          const Vec left = spread(rows.of(r < kFirst ? upper : lower, r % kFirst));
#pragma GCC unroll 4
          for (int v = 0; v < kWide; ++v)
            sums[r][v] = multiply_add(sums[r][v], left, right[v], Operand{});
        }
        upper += a_column, lower += a_column, b += b_row, next += next_step;
        // Otherwise the compiler counts them in ways that take more instructions.
        asm("" : "+r"(upper), "+r"(b), "+r"(next));
        if (kFirst < kRows) asm("" : "+r"(lower));
        return --k != 0;
      };
      // A step of AVX2 is so short that a jump after each one slows it.
      while (__builtin_expect(step() && (W != 8 || (step() && step() && step())), 1)) continue;
    } while (++group < p.groups);
    walk.at += walk.tile_step;
    if (--walk.tiles == 0) ++panel.walk;
    with_type(p.half, [&]<class T>(T) {
      if (panel.addend)
        each(T{}, panel.addend, [](Vec& sum, T* cell, int n) { sum += load(cell, n); });
      if (clips) {
        const Vec low = splat(p.low), high = splat(p.high);
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kWide; ++i)
          sums[i / kWide][i % kWide] = clip(sums[i / kWide][i % kWide], low, high);
      }
      each(T{}, p.c, [](Vec& sum, T* cell, int n) { store(cell, sum, n); });
    });
  }
}

// A tile takes a stretch of the only row; or a stretch of each row, with one group of its sums; or
// a cache line of each row, with one step; or else a row.
Walk walk(Region r, int64_t tiles, int64_t groups, int64_t k) {
  const char* at = reinterpret_cast<const char*>(r.first);
  const int64_t steps = groups * k, bytes = 4 * r.count, pitch = 4 * r.pitch;
  const auto pace = [](int64_t bytes, int64_t steps) { return least((bytes - 1) / steps + 1, 64); };
  if (r.rows == 1 || r.pitch == r.count) {
    const int64_t step = pace(bytes * r.rows, tiles * steps);
    return {at, least(tiles, (bytes * r.rows - 1) / (step * steps) + 1), step * steps, step * k,
            step};
  }
  if (groups > 1 && (r.rows == groups || r.rows == groups + 1)) {
    const int64_t step = pace(bytes, tiles * k);
    return {at, least(tiles, (bytes - 1) / (step * k) + 1), step * k, pitch, step};
  }
  if (r.rows > tiles && 4 * steps <= 5 * r.rows)
    return {at, least(tiles, (bytes + 63) / 64 + (pitch % 64 > 0)), 64, pitch * k, pitch};
  return {at, least(tiles, r.rows), pitch, pace(bytes, steps) * k, pace(bytes, steps)};
}

// Deals the regions out to the tiles, so that they are fetched at an even pace.
KANCIL_INLINE void plan_walks(const Product& p, int64_t tiles, Walk* walks) {
  if (p.next_count) {  // the usual case, with one quick division
    const int64_t step = least(4.f * p.next_count / (tiles * p.groups * p.k) + 0.99f, 64);
    *walks = {reinterpret_cast<const char*>(p.next), -1, step * p.groups * p.k, step * p.k, step};
    return;
  }
  int64_t unplanned = 0;
  for (const Region& r : p.later) unplanned += r.count * r.rows;
  for (const Region& r : p.later) {
    const int64_t size = r.count * r.rows;
    if (size == 0 || tiles == 0) continue;
    *walks = walk(r, size == unplanned ? tiles : (tiles * size - 1) / unplanned + 1, p.groups, p.k);
    tiles -= walks++->tiles, unplanned -= size;
  }
  *walks = {reinterpret_cast<const char*>(p.a), -1, 0, 0, 0};
}

struct Quotient {
  uint32_t whole, rest;
};
// Small products are frequent enough for a division to show.
KANCIL_INLINE Quotient divide(uint32_t a, uint32_t b) {
  return b == 1 ? Quotient{a, 0} : Quotient{a / b, a % b};
}

// Tiles have six rows, unless fewer rows of more vectors, or more of fewer, waste less.
KANCIL_INLINE uint32_t panels_of(uint32_t m, uint32_t vectors) {
  if (W == 16) return (m == 8 || m == 16) && vectors > 4 ? (vectors + 2) / 3 : (vectors + 3) / 4;
  if (m <= 2) return (vectors + 3) / 4;
  if (m <= 4 || m == 7 || m == 8) return (vectors + 2) / 3;
  // A panel of one vector would wait for its loads, so an odd one makes a panel of three.
  return vectors / 2 + (vectors == 1);
}

// Panels of near-equal widths, each in tiles of near-equal heights.
void multiply(const Product& p) {
  if (p.m <= 0 || p.n <= 0 || p.k <= 0) return;
  const uint32_t m = p.m, vectors = (p.n + W - 1) / W;
  const uint32_t panels = panels_of(m, vectors);
  const auto [narrow, broad] = divide(vectors, panels);
  const auto tiles_of = [m](int wide) {
    uint32_t tiles;
    with_count<kWidest>(wide, [&](auto w) { tiles = (m - 1) / tallest(w.value) + 1; });
    return tiles;
  };
  Panel panel;
  panel.addend = p.accumulate ? p.c : p.addend;
  panel.b_vector = p.b_vector ? p.b_vector : W, panel.c_vector = p.c_vector ? p.c_vector : W;
  plan_walks(p, int64_t{panels} * tiles_of(narrow), panel.walk = panel.walks);
  for (int64_t i = 0, vector = 0; i < panels; vector += narrow + (i++ < broad))
    with_count<kWidest>(narrow + (i < broad), [&](auto wide) {
      panel.a = p.a, panel.b = p.b + vector * panel.b_vector, panel.at = vector * panel.c_vector;
      panel.bias = p.bias ? p.bias + vector * W : nullptr;
      panel.last = least(p.n - (vector + wide.value - 1) * W, W);
      const auto run = [&](uint32_t height, uint32_t count) {
        with_count<tallest(wide.value)>(height, [&](auto rows) {
          with_flag(panel.last == W, [&](auto whole) {
            with_type(p.paired, [&]<class T>(T) {
              tiles<rows.value, wide.value, decltype(whole){}, T>(p, panel, count);
            });
          });
        });
      };
      const uint32_t count = tiles_of(wide.value);
      const auto [rows, tall] = divide(m, count);
      if (tall) run(rows + 1, tall);
      run(rows, count - tall);
    });
}

// Sums of rows of the thin side, which stay in cache, with rows of the other, which stream past.
template <int kThin, int kLong>
[[gnu::noinline, gnu::flatten]] void dot_block(const Product& p, bool turned, int64_t i,
                                               int64_t j) {
  const int64_t thin_row = turned ? p.b_row : p.a_row, long_row = turned ? p.a_row : p.b_row;
  const float *thin = (turned ? p.b : p.a) + i * thin_row,
              *other = (turned ? p.a : p.b) + j * long_row;
  Vec sums[kThin][kLong] = {};
  each_vector(p.k, [&](int64_t k, int n) {
    Vec left[kThin];
#pragma GCC unroll 4
    for (int r = 0; r < kThin; ++r) left[r] = load(thin + r * thin_row + k, n);
#pragma GCC unroll 4
    for (int c = 0; c < kLong; ++c) {
      Vec right = load(other + c * long_row + k, n);
      asm("" : "+v"(right));
      if (kThin == 1) __builtin_prefetch(other + c * long_row + k + 256);
#pragma GCC unroll 4
      for (int r = 0; r < kThin; ++r) sums[r][c] += left[r] * right;
    }
  });
#pragma GCC unroll 16
  for (int cell = 0; cell < kThin * kLong; ++cell) {
    const int r = cell / kLong, c = cell % kLong;
    const int64_t column = turned ? i + r : j + c, at = (turned ? j + c : i + r) * p.c_row + column;
    const float sum =
        total(sums[r][c]) + (p.addend ? p.addend[at] : 0) + (p.bias ? p.bias[column] : 0);
    p.c[at] = sum < p.low ? p.low : sum > p.high ? p.high : sum;
  }
}

void dots(const Product& p) {
  const bool turned = p.n < p.m;
  const int64_t few = turned ? p.n : p.m, many = turned ? p.m : p.n;
  for (int64_t j = 0; j < many; j += 4)
    for (int64_t i = 0; i < few; i += 3)
      with_count<3>(few - i, [&](auto thin) {
        with_count<4>(many - j,
                      [&](auto other) { dot_block<thin.value, other.value>(p, turned, i, j); });
      });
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
