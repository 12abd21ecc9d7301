// Winograd's transforms along one axis, on vectors of channels.
//
// They evaluate polynomials at 0 (if the points are an even number), at pairs of opposite points
// and at infinity, in that order. Both points of a pair share the sums of the even and of the odd
// powers. The value at 0 is a filter's first tap, and that at infinity its last.
#pragma once

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// Calls body(Count<i>) for each i below kCount.
template <int kCount, class Body>
KANCIL_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) unrolled<kCount - 1>(body), body(Count<kCount - 1>{});
}

template <int kCount, class Term>
KANCIL_INLINE Vec sum_of(Term term) {
  Vec sum = -Vec{};  // the zero that compilers may drop
  unrolled<kCount>([&](auto i) { sum += term(i); });
  return sum;
}

template <int kPoints>
struct Interpolation {
  static constexpr int kPairs = (kPoints - 1) / 2, kZero = 1 - kPoints % 2, kLast = kPoints - 1;

  // The positive points that round least.
  static constexpr float point(int pair) {
    constexpr float points[][5] = {{1},
                                   {1},
                                   {0.375, 1.25},
                                   {0.625, 1.5},
                                   {0.25, 0.875, 1.75},
                                   {0.5, 1, 2},
                                   {0.25, 0.625, 1.25, 2},
                                   {0.375, 0.75, 1.25, 2.5},
                                   {},
                                   {0.375, 0.625, 1, 1.5, 3}};
    return points[kPoints - 3][pair];
  }
  static constexpr double power(int pair, int exponent) {
    return exponent ? point(pair) * power(pair, exponent - 1) : 1;
  }
  // The coefficient of s^degree in the product of (s - point^2) over all pairs but `skipped`.
  static constexpr double vanishing(int skipped, int degree, int pair = 0) {
    if (pair == kPairs) return degree == 0;
    const double rest = vanishing(skipped, degree, pair + 1);
    if (pair == skipped) return rest;
    return vanishing(skipped, degree - 1, pair + 1) - power(pair, 2) * rest;
  }
  // Lagrange's weight, which goes with the filter. Pair -1 is the point 0.
  static constexpr double weight(int pair) {
    if (pair < 0) return 1 / vanishing(-1, 0);
    double gaps = 2 * power(pair, 1 + kZero);
    for (int other = 0; other < kPairs; ++other)
      if (other != pair) gaps *= power(pair, 2) - power(other, 2);
    return 1 / gaps;
  }
  template <double kFactor>
  KANCIL_INLINE static Vec times(Vec v) {
    return float(kFactor) * v;
  }

  KANCIL_INLINE static void input(const Vec* d, Vec* v) {
    // The terms come highest first, since that coefficient is 1.
    const auto series = [](auto skipped, const Vec* from) {
      constexpr int kDegree = kPairs - (skipped.value >= 0);
      return sum_of<kDegree + 1>([&](auto i) {
        return times<vanishing(skipped.value, kDegree - i.value)>(from[2 * (kDegree - i.value)]);
      });
    };
    if (kZero) v[0] = series(Count<-1>{}, d);
    unrolled<kPairs>([&](auto pair) {
      constexpr int k = pair.value;
      const Vec high = series(pair, d + kZero + 1), low = series(pair, d + kZero);
      v[kZero + 2 * k] = high + times<power(k, 1)>(low);
      v[kZero + 2 * k + 1] =
          kZero ? high - times<power(k, 1)>(low) : times<power(k, 1)>(low) - high;
    });
    v[kLast] = series(Count<-1>{}, d + kZero);
  }

  // The values at the points of the polynomial with kCount coefficients `c`.
  template <int kCount, bool kWeighted>
  KANCIL_INLINE static void evaluate(const Vec* c, Vec* v) {
    if (kZero) v[0] = times<kWeighted ? weight(-1) : 1.0>(c[0]);
    unrolled<kPairs>([&](auto pair) {
      constexpr int k = pair.value;
      constexpr double scale = kWeighted ? weight(k) : 1;
      const auto series = [](auto count, const Vec* from) {
        return sum_of<count.value>(
            [&](auto i) { return times<power(k, 2 * i.value)>(from[2 * i.value]); });
      };
      const Vec even = times<scale>(series(Count<(kCount + 1) / 2>{}, c));
      const Vec odd = times<scale * point(k)>(series(Count<kCount / 2>{}, c + 1));
      v[kZero + 2 * k] = even + odd, v[kZero + 2 * k + 1] = even - odd;
    });
    v[kLast] = c[kCount - 1];
  }

  // The adjoint of `evaluate`.
  template <int kCount, bool kWeighted>
  KANCIL_INLINE static void collect(const Vec* v, Vec* c) {
    unrolled<kCount>([&](auto degree) {
      constexpr int n = degree.value;
      c[n] = n == 0 && kZero   ? times<kWeighted ? weight(-1) : 1.0>(v[0])
             : n == kCount - 1 ? v[kLast]
                               : -Vec{};
      unrolled<kPairs>([&](auto pair) {
        constexpr int k = pair.value;
        const Vec plus = v[kZero + 2 * k], minus = v[kZero + 2 * k + 1];
        c[n] +=
            times<(kWeighted ? weight(k) : 1) * power(k, n)>(n % 2 ? plus - minus : plus + minus);
      });
    });
  }
};

// For filters of one tap, which leave nothing to save: each cell is a point.
template <int kPoints>
struct Copying {
  KANCIL_INLINE static void input(const Vec* d, Vec* v) {
    unrolled<kPoints>([&](auto i) { v[i.value] = d[i.value]; });
  }
  template <int kCount, bool kFilter>
  KANCIL_INLINE static void evaluate(const Vec* c, Vec* v) {
    unrolled<kPoints>([&](auto i) { v[i.value] = c[kFilter ? 0 : i.value]; });
  }
  template <int kCount, bool kFilter>
  KANCIL_INLINE static void collect(const Vec* v, Vec* c) {
    if constexpr (kFilter)
      c[0] = sum_of<kPoints>([&](auto i) { return v[i.value]; });
    else
      input(v, c);
  }
};

}  // namespace
}  // namespace kancil::simd
