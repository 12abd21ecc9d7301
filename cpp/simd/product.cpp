#include "simd/product.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// The largest block of c that leaves registers for a row of b.
constexpr int kRows = 6, kVectors = kIsa == Isa::avx512 ? 4 : 2;

// The last vector has `last` lanes. Rows past `rows` repeat the first and are not stored.
template <int kWide, bool kWhole>
void block(const Product& p, const float* a, const float* b, float* c, int rows, int last) {
  const auto lanes = [last](int v) { return kWhole || v < kWide - 1 ? W : last & (W - 1); };
  Vec sums[kRows][kWide] = {};
  int64_t starts[kRows];
  for (int r = 0; r < kRows; ++r) starts[r] = r < rows ? r * p.a_row : 0;
  const int64_t a_column = p.a_column, b_row = p.b_row;
  for (int64_t k = p.k; k > 0; --k, a += a_column, b += b_row) {
    Vec right[kWide];
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) right[v] = load(b + v * W, lanes(v));
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec left = splat(a[starts[r]]);
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) sums[r][v] += left * right[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) {
      float* out = c + r * p.c_row + v * W;
      store(out, p.accumulate ? sums[r][v] + load(out, lanes(v)) : sums[r][v], lanes(v));
    }
  }
}

template <int kWide>
void panel(const Product& p, int64_t column, int64_t width) {
  if constexpr (kWide > 1)
    if (width <= (kWide - 1) * W) return panel<kWide - 1>(p, column, width);
  const auto run = width == kWide * W ? block<kWide, true> : block<kWide, false>;
  for (int64_t row = 0; row < p.m; row += kRows)
    run(p, p.a + row * p.a_row, p.b + column, p.c + row * p.c_row + column, least(kRows, p.m - row),
        width - (kWide - 1) * W);
}

void multiply(const Product& p) {
  for (int64_t column = 0; column < p.n; column += kVectors * W)
    panel<kVectors>(p, column, least(kVectors * W, p.n - column));
}

}  // namespace

KANCIL_EXPORT_LOOPS(ProductLoops, multiply)

}  // namespace kancil::simd
