#include "simd/attention.h"

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// Fills what row r does not see with -inf, up to a whole vector.
KANCIL_INLINE void hide(const Scores& s, int64_t r, float* row) {
  const int64_t seen = s.seen + r < 0 ? 0 : least(s.seen + r, s.columns);
  int64_t i = seen / W * W;
  if (const int n = seen % W)
    store(row + i, first_lanes(splat(1), n) > 0 ? load(row + i) : splat(-kInf)), i += W;
  for (; i < s.columns; i += W) store(row + i, splat(-kInf));
}

KANCIL_INLINE void scale_row(float* row, int64_t width, float factor) {
  each_vector(width, [=](int64_t i, int n) { store(row + i, load(row + i, n) * factor, n); });
}

[[gnu::flatten]] void scale(const Rows& x, float factor) {
  for (int64_t r = 0; r < x.count; ++r) scale_row(x.first + r * x.pitch, x.width, factor);
}

[[gnu::flatten]] void mask(const Scores& scores, float* tile, const Mask& given) {
  const auto apply = [=, s = scores, m = given](auto function) {
    for (int64_t r = 0; r < s.rows; ++r) {
      const float* from = m.first + r * m.row;
      float* row = tile + r * s.pitch;
      const Vec lone = Vec(*reinterpret_cast<const int32_t*>(from) + Ints{});
      each_vector(s.columns, [&](int64_t i, int n) {
        __builtin_prefetch(from + 4 * m.row + i, 0, 2);
        store(row + i, function(load(row + i), m.column ? load(from + i, n) : lone));
      });
    }
  };
  switch (given.kind) {
    case Mask::kAdds:
      return apply([](Vec x, Vec m) { return x + m; });
    case Mask::kSubtracts:
      return apply([](Vec x, Vec m) { return x - m; });
    case Mask::kMultiplies:
      return apply([](Vec x, Vec m) { return x * m; });
    case Mask::kDivides:
      return apply([](Vec x, Vec m) { return x / m; });
    case Mask::kZeroes:
      return apply([](Vec x, Vec m) { return m == 0 ? Vec{} : x * m; });
    case Mask::kKeeps:
      return apply([](Vec x, Vec m) { return Ints(m) == 0 ? splat(-kInf) : x; });
  }
}

// A peak is never -inf, so that a row of -inf has weights of 0. NaN passes by it, into the sum.
[[gnu::flatten]] void weigh(const Scores& scores, float* tile, Softmax* softmax, const Rows& y,
                            bool first) {
  const Scores s = scores;
  const int64_t end = (s.columns + W - 1) / W * W;
  for (int64_t r = 0; r < s.rows; ++r) {
    float* row = tile + r * s.pitch;
    hide(s, r, row);
    const Softmax old = first ? Softmax{-__FLT_MAX__, 0} : softmax[r];
    Vec even = splat(old.peak), odd = load(row + end - W);
    for (int64_t i = 0; i + W < end; i += 2 * W)
      even = larger(load(row + i), even), odd = larger(load(row + i + W), odd);
    softmax[r] = {fold(larger(odd, even), [](Vec a, Vec b) { return larger(a, b); }), old.share};
    if (first || softmax[r].peak == old.peak) continue;
    const float carry = exp<false>(splat(old.peak - softmax[r].peak))[0];
    softmax[r].share *= carry;
    scale_row(y.first + r * y.pitch, y.width, carry);
  }
  for (int64_t r = 0; r < s.rows; ++r) {
    float* row = tile + r * s.pitch;
    const Vec peak = splat(softmax[r].peak);
    Vec sum{};
    for (int64_t i = 0; i < end; i += W) {
      const Vec e = exp<false>(load(row + i) - peak);
      store(row + i, e);
      sum += e;
    }
    softmax[r].share += total(sum);
  }
}

[[gnu::flatten]] void finish(Softmax* softmax, const Rows& y, float if_none) {
  for (int64_t r = 0; r < y.count; ++r) {
    float& share = softmax[r].share;
    share = share == 0 ? if_none : 1 / share;
    scale_row(y.first + r * y.pitch, y.width, share);
  }
}

// The mean of a row's slopes under its weights is the dot product of y and dy.
[[gnu::flatten]] void backward(const Scores& scores, const float* kept, const Softmax* softmax,
                               const float* dropout, const Rows& y, const Rows& dy, float factor,
                               float* weights, float* slopes) {
  const Scores s = scores;
  with_flag(kept, [&](auto is_kept) {
    with_flag(dropout, [&](auto drops) {
      for (int64_t r = 0; r < s.rows; ++r) {
        Vec dot{};
        each_vector(y.width, [&](int64_t i, int n) {
          dot += load(y.first + r * y.pitch + i, n) * load(dy.first + r * dy.pitch + i, n);
        });
        const Vec mean = splat(total(dot));
        const Vec peak = splat(softmax[r].peak), share = splat(softmax[r].share);
        if (!is_kept) hide(s, r, weights + r * s.pitch);
        for (int64_t i = r * s.pitch, end = i + s.columns; i < end; i += W) {
          const Vec p = is_kept ? load(kept + i) : share * exp<false>(load(weights + i) - peak);
          const Vec stays = drops ? load(dropout + i) : splat(1);
          store(slopes + i, p * factor * (load(slopes + i) * stays - mean));
          if (drops || !is_kept) store(weights + i, p * stays);
        }
      }
    });
  });
}

[[gnu::flatten]] void add_to(const Scores& s, const float* slopes, float* to, int64_t pitch) {
  for (int64_t r = 0; r < s.rows; ++r, slopes += s.pitch, to += pitch)
    each_vector(s.columns,
                [=](int64_t i, int n) { store(to + i, load(to + i, n) + load(slopes + i), n); });
}

}  // namespace

KANCIL_EXPORT_LOOPS(AttentionLoops, scale, mask, weigh, finish, backward, add_to)

}  // namespace kancil::simd
