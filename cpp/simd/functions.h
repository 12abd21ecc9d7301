// Elementary functions on vectors, good to a few units in the last place. NaN passes through all.
#pragma once

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
KANCIL_INLINE Vec polynomial([[maybe_unused]] Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(c0);
  else
    return c0 + x * polynomial(x, rest...);
}

KANCIL_INLINE Vec square(Vec x) { return x * x; }
KANCIL_INLINE Vec abs(Vec x) { return Vec(Ints(x) & INT32_MAX); }
KANCIL_INLINE Vec with_sign_of(Vec size, Vec x) { return Vec(Ints(size) | (Ints(x) & INT32_MIN)); }
KANCIL_INLINE Vec sign(Vec x) { return x > 0 ? splat(1) : x < 0 ? splat(-1) : x; }

// For a product with a factor that vanishes at infinity, where the product's limit is 0.
KANCIL_INLINE Vec finite_below(Vec x) { return at_least(x, splat(-__FLT_MAX__)); }
KANCIL_INLINE Vec finite(Vec x) { return clip(x, splat(-__FLT_MAX__), splat(__FLT_MAX__)); }

// A bound for `inside`. An infinite one becomes NaN, which shuts out not even infinity.
KANCIL_INLINE Vec gate_bound(Vec x) { return abs(x) == kInf ? splat(__builtin_nanf("")) : x; }

// Adding 2^13 times the leading power of two leaves float16's 10 bits of fraction.
KANCIL_INLINE Vec nearest_float16(Vec x) {
  const Vec rounder = 0x1p13f * clip(Vec(Ints(x) & 0x7f800000), splat(0x1p-14f), splat(0x1p16f));
  const Vec size = (abs(x) + rounder) - rounder;
  return with_sign_of(size > 65504.f ? splat(kInf) : size, x);
}

// ln 2 in two parts, the first short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// exp(r) - 1 for |r| <= ln(2) / 2, by Taylor's series.
KANCIL_INLINE Vec small_expm1(Vec r) {
  return r * polynomial(r, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

// exp(x) = 2^power (1 + excess).
struct Exponential {
  Ints power;
  Vec excess;
};

KANCIL_INLINE Exponential split_exp(Vec x) {
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  return {Ints(shifted) - Ints(splat(kRounder)), small_expm1(x - n * kLn2High - n * kLn2Low)};
}

// Results below the smallest normal number are 0. It is cheaper if x is known not to be positive.
template <bool kMayBePositive = true>
KANCIL_INLINE Vec exp(Vec x) {
  const auto [power, excess] = split_exp(clip(x, splat(-87.3f), splat(89.f)));
  const Vec fraction = 1 + excess;
  // 2^n in two factors, since 2^128 is not a float.
  const Ints part = power >> 1;
  const Vec result = kMayBePositive
                         ? fraction * Vec((part + 127) << 23) * Vec((power - part + 127) << 23)
                         : fraction * Vec((power + 127) << 23);
  return x < -87.3f ? Vec{} : result;
}

KANCIL_INLINE Vec expm1(Vec x) { return abs(x) < 0.34f ? small_expm1(x) : exp(x) - 1; }

// 2 atanh(s) = log((1 + s) / (1 - s)), for |s| <= 1/3.
KANCIL_INLINE Vec log_ratio(Vec s) {
  return s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

KANCIL_INLINE Vec log(Vec x) {
  const Ints tiny = x < 1.17549435e-38f;
  const Ints bits = Ints(abs(tiny ? x * 8388608.f : x));
  const Ints power = (bits - Ints(splat(0.70710678f))) >> 23;
  const Vec m = Vec(bits - (power << 23)), n = __builtin_convertvector(power - (tiny & 23), Vec);
  const Vec result = n * kLn2High + (log_ratio((m - 1) / (m + 1)) + n * kLn2Low);
  return x > 0 ? (x < kInf ? result : x) : x == 0 ? splat(-kInf) : splat(__builtin_nanf(""));
}

// The 1 hides a result too small to be normal, and 2^128 is infinity, so neither needs care.
KANCIL_INLINE Vec one_plus_exp(Vec x) {
  const auto [power, excess] = split_exp(clip(x, splat(-87.f), splat(89.f)));
  return (1 + excess) * Vec((power + 127) << 23) + 1;
}

KANCIL_INLINE Vec sigmoid(Vec x) { return 1 / one_plus_exp(-x); }

// log(1 + exp(-|x|)).
KANCIL_INLINE Vec softplus_tail(Vec x) {
  const Vec e = exp<false>(-abs(x));
  return log_ratio(e / (2 + e));
}

KANCIL_INLINE Vec softplus(Vec x) { return (x > 0 ? x : Vec{}) + softplus_tail(x); }

// From e = exp(-2 |x|) - 1, which is 2^power excess + (2^power - 1) without cancellation.
KANCIL_INLINE Vec tanh(Vec x) {
  const Vec twice = -2 * abs(x);
  const auto [power, excess] = split_exp(twice < -40.f ? splat(-40.f) : twice);
  const Vec scale = Vec((power + 127) << 23), e = scale * excess + (scale - 1);
  return with_sign_of(abs(e / (e + 2)), x);
}

// erfc(|x|) / exp(-x^2), by formula 7.1.26 of Abramowitz and Stegun, whose erfc is within 2e-7.
KANCIL_INLINE Vec scaled_erfc(Vec x) {
  const Vec t = 1 / (1 + 0.3275911f * abs(x));
  return t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
}

KANCIL_INLINE Vec erf(Vec x) {
  const Vec series = polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return abs(x) < 0.5f ? 1.12837917f * x * series
                       : with_sign_of(1 - scaled_erfc(x) * exp<false>(-x * x), x);
}

KANCIL_INLINE Vec bell(Vec x) { return exp<false>(-0.5f * x * x); }

// The standard normal distribution function.
KANCIL_INLINE Vec normal_cdf(Vec x) {
  const Vec tail = 0.5f * scaled_erfc(x * 0.70710678f) * bell(x);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace
}  // namespace kancil::simd
