// Winograd's F(kOut, kTaps) along one axis, on vectors of channels.
//
// It evaluates polynomials at 0, at pairs of opposite points and at infinity, in that order. Both
// points of a pair share the sums of the even and of the odd powers.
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

template <int kOutputs, int kFilterTaps>
struct Interpolation {
  static constexpr int kOut = kOutputs, kTaps = kFilterTaps;
  static constexpr int kIn = kOut + kTaps - 1, kPairs = kIn / 2 - 1;

  // The positive points that round least, which have products near 1.
  static constexpr float point(int pair) {
    constexpr float points[3][3] = {{1}, {0.625, 1.5}, {0.5, 1, 2}};
    return points[kPairs - 1][pair];
  }
  static constexpr float power(int pair, int exponent) {
    return exponent ? point(pair) * power(pair, exponent - 1) : 1;
  }
  // The coefficient of s^degree in the product of (s - point^2) over all pairs but `skipped`.
  static constexpr float vanishing(int skipped, int degree, int pair = 0) {
    if (pair == kPairs) return degree == 0;
    const float rest = vanishing(skipped, degree, pair + 1);
    if (pair == skipped) return rest;
    return vanishing(skipped, degree - 1, pair + 1) - power(pair, 2) * rest;
  }
  // Lagrange's weight, which goes with the filter. Pair -1 is the point 0.
  static constexpr float weight(int pair) {
    if (pair < 0) return 1 / vanishing(-1, 0);
    float gaps = 2 * power(pair, 2);
    for (int other = 0; other < kPairs; ++other)
      if (other != pair) gaps *= power(pair, 2) - power(other, 2);
    return 1 / gaps;
  }
  template <float kFactor>
  KANCIL_INLINE static Vec times(Vec v) {
    return kFactor * v;
  }

  KANCIL_INLINE static void input(const Vec* d, Vec* v) {
    // The terms come highest first, since that coefficient is 1.
    const auto series = [](auto skipped, const Vec* from) {
      constexpr int kDegree = kPairs - (skipped.value >= 0);
      return sum_of<kDegree + 1>([&](auto i) {
        return times<vanishing(skipped.value, kDegree - i.value)>(from[2 * (kDegree - i.value)]);
      });
    };
    v[0] = series(Count<-1>{}, d);
    unrolled<kPairs>([&](auto pair) {
      const Vec even = series(pair, d + 2), odd = times<point(pair.value)>(series(pair, d + 1));
      v[2 * pair.value + 1] = even + odd, v[2 * pair.value + 2] = even - odd;
    });
    v[kIn - 1] = series(Count<-1>{}, d + 1);
  }

  // The values at the points of the polynomial with kCount coefficients `c`.
  template <int kCount, bool kWeighted>
  KANCIL_INLINE static void evaluate(const Vec* c, Vec* v) {
    v[0] = times<kWeighted ? weight(-1) : 1.f>(c[0]);
    unrolled<kPairs>([&](auto pair) {
      constexpr int k = pair.value;
      constexpr float scale = kWeighted ? weight(k) : 1;
      const auto series = [](auto count, const Vec* from) {
        return sum_of<count.value>(
            [&](auto i) { return times<power(k, 2 * i.value)>(from[2 * i.value]); });
      };
      const Vec even = times<scale>(series(Count<(kCount + 1) / 2>{}, c));
      const Vec odd = times<scale * point(k)>(series(Count<kCount / 2>{}, c + 1));
      v[2 * k + 1] = even + odd, v[2 * k + 2] = even - odd;
    });
    v[kIn - 1] = c[kCount - 1];
  }

  // The adjoint of `evaluate`.
  template <int kCount, bool kWeighted>
  KANCIL_INLINE static void collect(const Vec* v, Vec* c) {
    unrolled<kCount>([&](auto degree) {
      constexpr int n = degree.value;
      c[n] = n == 0            ? times<kWeighted ? weight(-1) : 1.f>(v[0])
             : n == kCount - 1 ? v[kIn - 1]
                               : -Vec{};
      unrolled<kPairs>([&](auto pair) {
        constexpr int k = pair.value;
        const Vec both = n % 2 ? v[2 * k + 1] - v[2 * k + 2] : v[2 * k + 1] + v[2 * k + 2];
        c[n] += times<(kWeighted ? weight(k) : 1) * power(k, n)>(both);
      });
    });
  }

  static constexpr auto filter = evaluate<kTaps, true>, filter_adjoint = collect<kTaps, true>;
  static constexpr auto output = collect<kOut, false>, output_adjoint = evaluate<kOut, false>;
};

}  // namespace
}  // namespace kancil::simd
