// Circular and hyperbolic functions on vectors, good to a few units in the last place.
// The polynomials are minimax fits of the relative error.
#pragma once

#include "simd/functions.h"

namespace kancil::simd {
namespace {

constexpr float kHalfPi = 1.57079633f;

// sin(x + kQuarters * pi / 2).
template <int kQuarters>
KANCIL_INLINE Vec wave(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  const Vec shifted = x * (0.5f / kHalfPi) + 0.5f * kQuarters + kRounder;
  const Vec n = 2 * (shifted - kRounder) - 1.f * kQuarters;
  // Pi / 2 in four parts. The first three are short, so that their products with n are exact.
  const Vec r = x - n * 0x1.92p0f - n * 0x1.fbp-12f - n * 0x1.51p-22f - n * 0x1.0b4612p-34f;
  const Vec y =
      r * polynomial(r * r, 1.f, -0.166666597f, 0.0083330553f, -0.000198087815f, 2.60387128e-06f);
  const Vec near = clip((Ints(shifted) & 1) != 0 ? -y : y, splat(-1), splat(1));
  return patched(near, abs(x) > 32768.f,
                 [&](int i) { return kQuarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]); });
}
KANCIL_INLINE Vec sin(Vec x) { return wave<0>(x); }
KANCIL_INLINE Vec cos(Vec x) { return wave<1>(x); }

KANCIL_INLINE Vec atan(Vec x) {
  const Vec size = abs(x), t = size > 1 ? 1 / size : size;
  const Vec y = t * polynomial(t * t, 1.f, -0.333331525f, 0.199937731f, -0.142110556f, 0.106660046f,
                               -0.0755221397f, 0.0432118587f, -0.0163679272f, 0.00292069186f);
  return with_sign_of(size > 1 ? kHalfPi - y : y, x);
}

// asin |x| up to 1/2, and acos |x| beyond.
KANCIL_INLINE Vec nearer_arc(Vec x) {
  const Ints far = abs(x) > 0.5f;
  const Vec u = far ? 0.5f * (1 - abs(x)) : x * x;
  return (far ? 2 * sqrt(u) : abs(x)) * polynomial(u, 1.f, 0.166667521f, 0.0749529749f,
                                                   0.0454703756f, 0.0241795219f, 0.0421662964f);
}

KANCIL_INLINE Vec asin(Vec x) {
  return with_sign_of(abs(x) > 0.5f ? kHalfPi - nearer_arc(x) : nearer_arc(x), x);
}

KANCIL_INLINE Vec acos(Vec x) {
  const Vec arc = nearer_arc(x);
  return x > 0.5f ? arc : x < -0.5f ? 2 * kHalfPi - arc : kHalfPi - with_sign_of(arc, x);
}

// Both go by exp(|x| / 2), since exp |x| overflows before they do.
KANCIL_INLINE Vec sinh(Vec x) {
  const Vec root = exp(0.5f * abs(x));
  return with_sign_of(abs(0.5f * root * expm1(-2 * abs(x)) * root), x);
}

KANCIL_INLINE Vec cosh(Vec x) {
  const Vec root = exp(0.5f * abs(x)), half = 0.5f * root * root;
  return half + 0.25f / half;
}

KANCIL_INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  return log(sum) + (x < 0x1p24f ? (x - (sum - 1)) / sum : Vec{});
}

// log(1 + near), or log(2 x) where the squares in `near` would overflow.
KANCIL_INLINE Vec area(Vec x, Vec near) {
  return log1p(x > 1e9f ? x : near) + (x > 1e9f ? splat(0.693147181f) : Vec{});
}

KANCIL_INLINE Vec asinh(Vec x) {
  return with_sign_of(area(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))), x);
}

KANCIL_INLINE Vec acosh(Vec x) {
  const Vec t = x < 1 ? splat(__builtin_nanf("")) : x - 1;
  return area(x, t + sqrt(t * (t + 2)));
}

KANCIL_INLINE Vec atanh(Vec x) { return with_sign_of(0.5f * log1p(2 * abs(x) / (1 - abs(x))), x); }

}  // namespace
}  // namespace kancil::simd
