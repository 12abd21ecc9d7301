#include "simd/product.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

constexpr int kVectors = panel_of(kIsa) / W;

// A block of c in registers. Its last vector has `last` lanes. It fetches a cache line at `next`,
// moving by `next_step`, for each k.
template <int kRows, int kWide, bool kWhole>
[[gnu::noinline]] void block(const Product& p, const float* a, const float* b, float* c, int last,
                             const float* next, int64_t next_step) {
  const auto lanes = [last](int v) { return kWhole || v < kWide - 1 ? W : last & (W - 1); };
  const int64_t a_row = p.a_row, a_column = p.a_column, b_row = p.b_row, c_row = p.c_row;
  Vec sums[kRows][kWide];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWide; ++i) {
    sums[i / kWide][i % kWide] = Vec{};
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
  for (int64_t i = 0, row = 0; i < blocks; row += rows + (i++ < tall)) {
    const bool fetches = fetched < p.next_count;
    with_count<kMost>(rows + (i < tall), [&](auto count) {
      block<count.value, kWide, kWhole>(p, p.a + row * p.a_row, p.b + column,
                                        p.c + row * p.c_row + column, last,
                                        fetches ? p.next + fetched : p.b, fetches ? 16 : 0);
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

KANCIL_EXPORT_LOOPS(ProductLoops, multiply, gather, scatter, widen, narrow)

}  // namespace kancil::simd
