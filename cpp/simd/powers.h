// Powers, quotients and remainders on vectors. They work in double, and leave lanes beyond their
// range to the C library.
#pragma once

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// It fills two registers, so no function takes or returns one.
using Doubles = double __attribute__((vector_size(2 * sizeof(Vec))));
#define WIDENED(x) __builtin_convertvector(x, Doubles)
#define NARROWED(x) __builtin_convertvector(x, Vec)

[[gnu::noinline]] Vec power(Vec a, Vec b) {
  const auto [octaves, m] = logarithm_parts(a);
  const Doubles s = WIDENED(m - 1) / (WIDENED(m) + 1), u = s * s;
  const Doubles series =
      1 + u * (1. / 3 + u * (1. / 5 + u * (1. / 7 + u * (1. / 9 + u * (1. / 11 + u * (1. / 13))))));
  const Doubles exponent = WIDENED(b) * (WIDENED(octaves) + 2.8853900817779268 * s * series);
  const Vec rough = NARROWED(exponent);
  const auto [n, scale] = octave(rough);
  const Doubles r = (exponent - WIDENED(n)) * 0.6931471805599453;
  Doubles sum = 1 + r * (1. / 9);
#pragma GCC unroll 8
  for (int k = 8; k > 0; --k) sum = 1 + sum * (r * (1. / k));
  const Vec size = a == 0 ? Vec{} : NARROWED(sum) * scale;
  const Ints whole = nearest_even(b) == b, odd = whole & (nearest_even(0.5f * b) != 0.5f * b);
  const Vec y = (a < 0) & ~whole ? splat(__builtin_nanf("")) : odd ? with_sign_of(size, a) : size;
  const Ints done = a == 0 ? b > 0 : (abs(a) < kInf) & (abs(rough) < 125);
  return patched(y, ~done, [&](int i) { return __builtin_powf(a[i], b[i]); });
}

// The exponents that users write most take no logarithm.
KANCIL_INLINE Vec fixed_power(Vec x, Vec exponent) {
  const float n = exponent[0];
  return n == 2       ? x * x
         : n == 3     ? x * x * x
         : n == 4     ? square(x * x)
         : n == 0.5f  ? sqrt(x)
         : n == -0.5f ? 1 / sqrt(x)
         : n == -1.5f ? 1 / (sqrt(x) * x)
         : n == -1    ? 1 / x
         : n == -2    ? 1 / (x * x)
         : n == -3    ? 1 / (x * x * x)
                      : power(x, exponent);
}

// A quotient just under a whole number may have rounded up to it.
KANCIL_INLINE Vec floor_quotient(Vec a, Vec b) {
  const Vec whole = floor(a / b),
            excess = NARROWED((WIDENED(a) / WIDENED(b) - WIDENED(whole)) * 1e30);
  return patched(excess < 0 ? whole - 1 : whole, abs(whole) >= 0x1p23f,
                 [&](int i) { return __builtin_floor(double{a[i]} / b[i]); });
}

// It has the sign of a.
KANCIL_INLINE Vec truncated_remainder(Vec a, Vec b) {
  const Vec whole = floor(abs(a / b));
  const Vec rest = NARROWED(WIDENED(abs(a)) - WIDENED(whole) * WIDENED(abs(b)));
  return patched(with_sign_of(rest < 0 ? rest + abs(b) : rest, a),
                 ~((whole < 0x1p23f) & (abs(b) < kInf) & (abs(b) > 1e-30f)),
                 [&](int i) { return __builtin_fmodf(a[i], b[i]); });
}

// It has the sign of b.
KANCIL_INLINE Vec floored_remainder(Vec a, Vec b) {
  const Vec rest = truncated_remainder(a, b);
  return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest;
}

}  // namespace
}  // namespace kancil::simd
