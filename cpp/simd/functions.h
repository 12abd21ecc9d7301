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

// A bound for `inside`. An infinite one becomes NaN, which shuts out not even infinity.
KANCIL_INLINE Vec gate_bound(Vec x) { return abs(x) == kInf ? splat(__builtin_nanf("")) : x; }

// y, with lane(i) in each lane that is `left`. Those are seldom any.
template <class Lane>
KANCIL_INLINE Vec patched(Vec y, Ints left, Lane lane) {
  for (unsigned rest = inside(left ? splat(1) : Vec{}, Vec{}, splat(2)); rest; rest &= rest - 1)
    y[__builtin_ctz(rest)] = lane(__builtin_ctz(rest));
  return y;
}

// From 2^23 on, every float is whole.
KANCIL_INLINE Vec nearest_even(Vec x) {
  return abs(x) < 0x1p23f ? with_sign_of((abs(x) + 0x1p23f) - 0x1p23f, x) : x;
}
KANCIL_INLINE Vec floor(Vec x) {
  return nearest_even(x) - (nearest_even(x) > x ? splat(1) : Vec{});
}
KANCIL_INLINE Vec nearest(Vec x) { return with_sign_of(floor(abs(x) + 0.49999997f), x); }

// Adding 2^13 times the leading power of two leaves float16's 10 bits of fraction.
KANCIL_INLINE Vec nearest_float16(Vec x) {
  const Vec rounder = 0x1p13f * clip(Vec(Ints(x) & 0x7f800000), splat(0x1p-14f), splat(0x1p16f));
  const Vec size = (abs(x) + rounder) - rounder;
  return with_sign_of(size > 65504.f ? splat(kInf) : size, x);
}

// ln 2 in two parts, the first short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// x - n ln 2. Where the product is not rounded, one float holds enough of ln 2.
KANCIL_INLINE Vec minus_ln2_times(Vec x, Vec n) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(n, splat(-0.693147181f), x);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(n, splat(-0.693147181f), x);
#else
  return x - n * kLn2High - n * kLn2Low;
#endif
}

// The whole number n nearest to x, and 2^n. That is 0 at n = -127 and infinity at 128, which spares
// tests for underflow and overflow, and is garbage beyond.
struct Octave {
  Vec n, power;
};

KANCIL_INLINE Octave octave(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves an exponent's bits at the bottom
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  const Vec shifted = x + kRounder;
  return {shifted - kRounder, Vec(Bits(shifted) << 23)};
}

constexpr float kLog2E = 1.44269504f;

// exp(r) for |r| <= ln(2) / 2. This and the next are minimax fits of the relative error.
KANCIL_INLINE Vec small_exp(Vec r) {
  return polynomial(r, 1.f, 0.9999997f, 0.49999148f, 0.16667649f, 0.041898202f, 0.008289655f);
}

KANCIL_INLINE Vec small_expm1(Vec r) {
  return r *
         polynomial(r, 1.f, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366265f, 0.0013870674f);
}

// For x from -88, where it is 0, to 89. It is infinite from 88.4, a little early.
KANCIL_INLINE Vec bounded_exp(Vec x) {
  const auto [n, power] = octave(x * kLog2E);
  return small_exp(minus_ln2_times(x, n)) * power;
}

// Results below the smallest normal number are 0. It is cheaper if x is known to be below 88.
template <bool kMayOverflow = true>
KANCIL_INLINE Vec exp(Vec x) {
  x = at_least(x, splat(-88));
  if (!kMayOverflow) return bounded_exp(x);
  x = at_most(x, splat(89));
  const auto [n, power] = octave(x * kLog2E);
  // In two factors, since 2^128 is not a float.
  return small_exp(minus_ln2_times(x, n)) * at_least(n - 126, splat(1)) *
         at_most(power, splat(0x1p127f));
}

// exp(x) - 1 for x <= 0, summed so that nothing cancels.
KANCIL_INLINE Vec expm1(Vec x) {
  x = at_least(x, splat(-88));
  const auto [n, power] = octave(x * kLog2E);
  return power * small_expm1(minus_ln2_times(x, n)) + (power - 1);
}

// 2 atanh(s) = log((1 + s) / (1 - s)), for |s| <= 1/3.
KANCIL_INLINE Vec log_ratio(Vec s) {
  return s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

// |x| = 2^n m, with m from sqrt(1/2) to sqrt(2).
struct LogarithmParts {
  Vec n, m;
};
KANCIL_INLINE LogarithmParts logarithm_parts(Vec x) {
  const Ints tiny = abs(x) < 1.17549435e-38f;
  const Ints bits = Ints(abs(tiny ? x * 8388608.f : x));
  const Ints power = (bits - Ints(splat(0.70710678f))) >> 23;
  return {__builtin_convertvector(power - (tiny & 23), Vec), Vec(bits - (power << 23))};
}

KANCIL_INLINE Vec log(Vec x) {
  const auto [n, m] = logarithm_parts(x);
  const Vec result = n * kLn2High + (log_ratio((m - 1) / (m + 1)) + n * kLn2Low);
  return x > 0 ? (x < kInf ? result : x) : x == 0 ? splat(-kInf) : splat(__builtin_nanf(""));
}

// Beyond these bounds a sigmoid is exactly 0 or 1.
KANCIL_INLINE Vec above_floor(Vec x) { return at_least(x, splat(-89)); }
KANCIL_INLINE Vec unsaturated(Vec x) { return at_most(above_floor(x), splat(88)); }

KANCIL_INLINE Vec one_plus_exp_minus(Vec x) { return 1 + bounded_exp(-unsaturated(x)); }
KANCIL_INLINE Vec sigmoid(Vec x) { return 1 / one_plus_exp_minus(x); }
// A division of 16 lanes takes as long as all the rest, so there it is shared with the slope.
KANCIL_INLINE Vec swish(Vec x) {
  return W == 16 ? above_floor(x) * sigmoid(x) : above_floor(x) / one_plus_exp_minus(x);
}
KANCIL_INLINE Vec swish_slope(Vec x) {
  return sigmoid(x) * (1 + unsaturated(x) * (1 - sigmoid(x)));
}

// log(1 + exp(-|x|)).
KANCIL_INLINE Vec softplus_tail(Vec x) {
  const Vec e = exp<false>(-abs(x));
  return log_ratio(e / (2 + e));
}

KANCIL_INLINE Vec softplus(Vec x) { return (x > 0 ? x : Vec{}) + softplus_tail(x); }

// tanh(softplus(x)), from e = exp(x). It is 1 from x = 20 on.
KANCIL_INLINE Vec mish_gate(Vec e) { return e * (e + 2) / (e * (e + 2) + 2); }
KANCIL_INLINE Vec mish(Vec x) {
  return above_floor(x) * mish_gate(exp<false>(at_most(x, splat(20))));
}
KANCIL_INLINE Vec mish_slope(Vec x) {
  const Vec bounded = at_most(x, splat(20)), e = exp<false>(bounded), gate = mish_gate(e);
  return gate + above_floor(bounded) * (1 - gate * gate) * (e / (1 + e));
}

KANCIL_INLINE Vec tanh(Vec x) {
  const Vec e = expm1(-2 * abs(x));
  return with_sign_of(abs(e / (e + 2)), x);
}

// The standard normal distribution at t = |x|: its density is `bell` / sqrt(2 pi), and its mass
// beyond t is `bell * ratio`, within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
struct NormalTail {
  Vec t, bell, ratio;
};

KANCIL_INLINE NormalTail normal_tail(Vec x) {
  const Vec t = at_most(abs(x), splat(13.25f));  // where the bell is 0
  const Vec k = 1 / (1 + 0.2316419f * t), exponent = t * t * (-kLog2E / 2);
  const auto [n, power] = octave(exponent);
  const Vec fraction = polynomial(exponent - n, 1.f, 0.693147f, 0.24022247f, 0.055507112f,
                                  0.009671294f, 0.0013269403f);  // 2 to that power
  return {
      t, power * fraction,
      k * polynomial(k, 0.127414796f, -0.142248368f, 0.710706871f, -0.726576014f, 0.530702715f)};
}

KANCIL_INLINE Vec gelu(Vec x) {
  const auto [t, bell, ratio] = normal_tail(x);
  return at_least(x, Vec{}) - t * ratio * bell;
}

KANCIL_INLINE Vec gelu_slope(Vec x) {
  const auto [t, bell, ratio] = normal_tail(x);
  const Vec left = bell * (ratio - 0.39894228f * t);
  return Ints(x) < 0 ? left : 1 - left;
}

KANCIL_INLINE Vec erf(Vec x) {
  const Vec series = polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  const NormalTail tail = normal_tail(1.41421356f * x);
  return abs(x) < 0.5f ? 1.12837917f * x * series : with_sign_of(1 - 2 * tail.ratio * tail.bell, x);
}

}  // namespace
}  // namespace kancil::simd
