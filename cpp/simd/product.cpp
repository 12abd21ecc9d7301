#include "simd/product.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

constexpr int kVectors = panel_of(kIsa) / W;

// A block of c in registers. Its last vector has `last` lanes. It fetches a cache line at `next`,
// moving by `next_step`, for each k.
template <int kRows, int kWide, bool kWhole>
[[gnu::noinline]] void block(const Product& p, const float* a, const float* b, float* c,
                             const float* bias, int last, const float* next, int64_t next_step) {
  const auto lanes = [last](int v) { return kWhole || v < kWide - 1 ? W : last & (W - 1); };
  const int64_t a_row = p.a_row, a_column = p.a_column, b_row = p.b_row, c_row = p.c_row;
  Vec sums[kRows][kWide];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWide; ++i) {
    sums[i / kWide][i % kWide] = bias ? load(bias + i % kWide * W, lanes(i % kWide)) : Vec{};
    __builtin_prefetch(c + i / kWide * c_row + i % kWide * W, 1);
  }
#pragma GCC unroll 2
  for (int64_t k = p.k; k > 0; --k, a += a_column, b += b_row, next += next_step) {
    Vec right[kWide];
    __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) right[v] = load(b + v * W, lanes(v));
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec left = splat(a[r * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) sums[r][v] += left * right[v];
    }
  }
  const bool accumulate = p.accumulate;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWide; ++i) {
    const int r = i / kWide, v = i % kWide;
    float* out = c + r * c_row + v * W;
    store(out, accumulate ? sums[r][v] + load(out, lanes(v)) : sums[r][v], lanes(v));
  }
}

template <int kWide, bool kWhole>
KANCIL_INLINE void panel(const Product& p, int64_t column, int last, int64_t& fetched) {
  // The most rows that leave registers for a row of b.
  constexpr int kMost = kWide == kVectors ? 6 : 8;
  const int64_t blocks = (p.m + kMost - 1) / kMost, tall = p.m % blocks, rows = p.m / blocks;
  const float* b = p.b + column;
  const float* bias = p.bias ? p.bias + column : nullptr;
  for (int64_t i = 0, row = 0; i < blocks; row += rows + (i++ < tall)) {
    const bool fetches = fetched < p.next_count;
    with_count<kMost>(rows + (i < tall), [&](auto count) {
      block<count.value, kWide, kWhole>(p, p.a + row * p.a_row, b, p.c + row * p.c_row + column,
                                        bias, last, fetches ? p.next + fetched : p.b,
                                        fetches ? 16 : 0);
    });
    fetched += 16 * p.k;
  }
}

void multiply(const Product& p) {
  int64_t fetched = 0;
  for (int64_t column = 0; column < p.n && p.m > 0; column += kVectors * W) {
    const int width = least(kVectors * W, p.n - column);
    with_count<kVectors>((width + W - 1) / W, [&](auto wide) {
      with_flag(width % W == 0, [&](auto whole) {
        panel<wide.value, decltype(whole){}>(p, column, width % W, fetched);
      });
    });
  }
}

void multiply_packed(const Product& p, const Packed& packed) {
  const float* a = p.a;
  for (int64_t row = 0, run = 0; row < p.m; row += kStrip, a += packed.a_strip)
    with_count<kStrip>(p.m - row, [&](auto rows) {
      const float* b = p.b;
      for (int64_t column = 0; column < p.n; column += kVectors * W, b += packed.b_panel, ++run) {
        const int width = least(kVectors * W, p.n - column);
        const bool of_a = run < packed.a.runs;
        const Ahead& ahead = of_a ? packed.a : packed.b;
        const int64_t nth = of_a ? run : run - packed.a.runs;
        const bool fetches = nth < ahead.runs;
        with_count<kVectors>((width + W - 1) / W, [&](auto wide) {
          with_flag(width % W == 0, [&](auto whole) {
            block<rows.value, wide.value, decltype(whole){}>(
                p, a, b, p.c + row * p.c_row + column, p.bias ? p.bias + column : nullptr,
                width % W, fetches ? ahead.first + nth * ahead.run_step : a,
                fetches ? ahead.step : 0);
          });
        });
      }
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
    float& out = p.c[(row + r) * p.c_row + column + c];
    out = total(sums[r][c]) + (p.accumulate ? out : 0) + (p.bias ? p.bias[column + c] : 0);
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

// Rows are taken a few at a time, so that each panel gets whole cache lines.
template <int kPanel>
[[gnu::flatten]] void pack(const Packing& packing) {
  constexpr int kTogether = 8, kRead = (kPanel + W - 1) / W * W;
  const Packing p = packing;
  for (int64_t top = 0; top < p.depth; top += kTogether) {
    const int64_t count = least(kTogether, p.depth - top);
    float* to = p.to + top * kPanel;
    for (int64_t first = 0; first < p.width; first += kPanel, to += p.step) {
      const float* from = p.from + top * p.pitch + first;
      const auto copy = [&](int64_t width) {
        for (int64_t k = 0; k < count; ++k) {
          __builtin_prefetch(from + (k + kTogether) * p.pitch, 0, 2);
          each_vector(width, [&](int64_t i, int n) {
            store(to + k * kPanel + i, load(from + k * p.pitch + i, n));
          });
        }
      };
      p.width - first >= kRead ? copy(kRead) : copy(p.width - first);
    }
  }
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
  const Packing p = packing;
  for (int64_t column = 0; column < p.width; column += W) {
    const float* from = p.from + column * p.pitch;
    float* to = p.to + column / (kVectors * W) * p.step + column % (kVectors * W);
    with_flag(p.width - column >= W, [&](auto whole) {
      each_vector(p.depth, [&](int64_t k, int n) {
        Vec square[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
          if (k % 16 == 0) __builtin_prefetch(from + (i + W) * p.pitch + k, 0, 2);
          square[i] = whole || column + i < p.width ? load(from + i * p.pitch + k, n) : Vec{};
        }
        turn(square);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i)
          if (i < n) store(to + (k + i) * kVectors * W, square[i]);
      });
    });
  }
}

// Calls move(cell of the tile, cell of the image, lanes, padding) for each vector of each run.
template <class Move>
KANCIL_INLINE void each_run(const Windows w, Move move) {
  int64_t column = 0;
  for (const Run* run = w.runs; run != w.end; column += run++->length) {
    const Run r = *run;
    if (r.length < 4 * W) {
      each_vector(r.length, [&](int64_t i, int n) {
        for (int64_t k = 0; k < w.count; ++k)
          move(column + i + k * w.pitch, r.offset + i + k * w.step, n, r.padding);
      });
      continue;
    }
    for (int64_t k = 0; k < w.count; ++k)
      each_vector(r.length, [&](int64_t i, int n) {
        move(column + i + k * w.pitch, r.offset + i + k * w.step, n, r.padding);
      });
  }
}

[[gnu::flatten]] void gather(float* rows, const float* image, const Windows& windows) {
  each_run(windows, [=](int64_t cell, int64_t at, int n, bool padding) {
    store(rows + cell, padding ? Vec{} : load(image + at, n));
  });
}

[[gnu::flatten]] void scatter(const float* rows, float* image, const Windows& windows) {
  each_run(windows, [=](int64_t cell, int64_t at, int n, bool padding) {
    if (!padding) store(image + at, load(image + at, n) + load(rows + cell, n), n);
  });
}

// These two fetch the positions that follow, which the thread's next task has.
[[gnu::flatten]] void widen(const void* sample, const Strip& strip, float* rows) {
  with_type(true, [=, s = strip]<class T>(T) {
    const T* from = static_cast<const T*>(sample);
    for (int64_t channel = 0; channel < s.channels; channel += W, from += s.block)
      for (int64_t i = 0; i < s.positions; ++i) {
        __builtin_prefetch(from + (i + s.positions) * W, 0, 2);
        store(rows + i * s.pitch + channel, load(from + i * W));
      }
  });
}

[[gnu::flatten]] void narrow(const float* rows, const float* bias, const Strip& strip,
                             void* sample) {
  with_type(true, [=, s = strip]<class T>(T) {
    each_vector(s.channels, [&](int64_t channel, int n) {
      const Vec shift = bias ? load(bias + channel, n) : Vec{};
      T* to = static_cast<T*>(sample) + channel / W * s.block;
      for (int64_t i = 0; i < s.positions; ++i) {
        __builtin_prefetch(to + (i + s.positions) * W, 1, 2);
        store(to + i * W, load(rows + i * s.pitch + channel, n) + shift);
      }
    });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(ProductLoops, multiply, multiply_packed, dots, pack<kVectors * W>, pack_turned,
                    pack<kStrip>, gather, scatter, widen, narrow)

}  // namespace kancil::simd
