#include "simd/direct.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, float) { return sum + a * b; }
KANCIL_INLINE Vec words_of(Vec value, Vec, float) { return value; }

#if defined(__AVX512F__)
KANCIL_INLINE Vec multiply_add(Vec sum, Vec a, Vec b, Half) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
KANCIL_INLINE Vec words_of(Vec low, Vec high, Half) {
  const auto widened = [](Vec v) {
    return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(_mm512_cvtneps_pbh(v))));
  };
  return Vec(widened(low) | widened(high) << 16);
}
#endif

// Without arithmetic, which would flush a pair that looks like a denormal float.
KANCIL_INLINE Vec spread(const float* word) {
  return Vec(*reinterpret_cast<const int32_t*>(word) + Ints{});
}

// Positions [at, at + kRows) of a panel, in registers.
template <int kRows, int kWide, class T>
[[gnu::noinline]] void block(const Panel& p, const Finish& f, int64_t at, const char* next,
                             int64_t next_step) {
  const int last = f.channels - (kWide - 1) * W;
  Vec sums[kRows][kWide];
#pragma GCC unroll 4
  for (int v = 0; v < kWide; ++v) {
    const Vec bias = f.bias ? load(f.bias + v * W, v < kWide - 1 ? W : last) : Vec{};
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) sums[r][v] = bias;
  }
  // Two pointers share their rows' offsets, since there are too few registers for one each.
  constexpr int kFirst = (kRows + 1) / 2;
  const int64_t x_step = p.x_step, k_step = p.k_step, stream = p.taps * p.depth * W;
  const float* w = p.w;
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const float *upper = p.x + at * x_step + tap * p.tap_step, *lower = upper + kFirst * x_step;
    const float* const end = w + p.depth * W;
    do {
      asm("" : "+r"(upper), "+r"(lower), "+r"(w));
      __builtin_prefetch(next, 0, 2);
      Vec right[kWide];
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) right[v] = load(w + v * stream);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vec left = spread((r < kFirst ? upper : lower) + r % kFirst * x_step);
#pragma GCC unroll 4
        for (int v = 0; v < kWide; ++v) sums[r][v] = multiply_add(sums[r][v], left, right[v], T{});
      }
      upper += k_step, lower += k_step, w += W, next += next_step;
    } while (w != end);
  }
  const Vec low = splat(f.low), high = splat(f.high);
  const int64_t ahead = p.y_ahead;
  const auto each = [&](const void* data, auto body) {
    Cursor<T> rows{static_cast<T*>(const_cast<void*>(data)) + at * f.step, f.step};
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      T* row = rows.next();
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) {
        if (v * W * sizeof(T) % 64 == 0) __builtin_prefetch(row + v * W + ahead, 1, 2);
        body(sums[r][v], row + v * W, v < kWide - 1 ? W : last);
      }
    }
  };
  if (f.addend) each(f.addend, [](Vec& sum, T* cell, int n) { sum += load(cell, n); });
  each(f.y, [=](Vec& sum, T* cell, int n) { store(cell, clip(sum, low, high), n); });
}

void multiply(const Panel& p, const Finish& f) {
  with_type(f.half, [&]<class T>(T) {
    with_count<kMostPanelVectors>((f.channels + W - 1) / W, [&](auto wide) {
      constexpr int kMost = kIsa != Isa::avx512 ? 2 : wide.value > 2 ? 24 / wide.value : 12;
      const int64_t blocks = (p.positions + kMost - 1) / kMost, steps = p.taps * p.depth;
      const int64_t rows = p.positions / blocks, tall = p.positions % blocks;
      const int64_t step = least((p.next_bytes + blocks * steps - 1) / (blocks * steps), 64);
      const char* next = static_cast<const char*>(p.next);
      for (int64_t i = 0, at = 0; i < blocks; at += rows + (i++ < tall), next += step * steps)
        with_count<kMost>(rows + (i < tall), [&](auto count) {
          block<count.value, wide.value, T>(p, f, at, next, step);
        });
    });
  });
}

[[gnu::flatten]] void pack(const float* const* rows, int64_t width, int64_t first, int64_t count,
                           bool half, float* words) {
  const int64_t begin = least(first < 0 ? -first : 0, count), end = least(width - first, count);
  const float *low = rows[0], *high = half ? rows[1] : nullptr;
  for (int64_t i = 0; i < begin; i += W) store(words + i, Vec{});
  with_type(half, [&]<class T>(T) {
    each_vector(end > begin ? end - begin : 0, [&](int64_t i, int n) {
      const auto read = [&](const float* row) {
        return row ? load(row + first + begin + i, n) : Vec{};
      };
      store(words + begin + i, words_of(read(low), read(high), T{}));
    });
  });
  for (int64_t i = end > begin ? end : begin; i < count; i += W) store(words + i, Vec{});
}

// A column of a vector of channels.
struct Column {
  Vec top, middle, bottom;
  KANCIL_INLINE Vec onto(Vec sum, const Column& w) const {
    return sum + top * w.top + middle * w.middle + bottom * w.bottom;
  }
};

template <class T>
struct Columns {
  Cursor<const T> top, middle, bottom;
  KANCIL_INLINE Column next(int n, bool inside = true) {
    const T *a = top.next(), *b = middle.next(), *c = bottom.next();
    return inside ? Column{load(a, n), load(b, n), load(c, n)} : Column{};
  }
};

// Slides along the row. Each column is read once, and goes to the sums of all its windows.
template <int kStride, class T>
KANCIL_INLINE void slide(const Rows3& s, const Finish& f, int64_t channel, int n,
                         Cursor<const T>& later) {
  static constexpr T kZeros[W] = {};
  const auto row = [&](const void* x) {
    return x ? Cursor<const T>{static_cast<const T*>(x) + channel + s.first * f.step, f.step}
             : Cursor<const T>{kZeros, 0};
  };
  const float* w = s.w + channel * 9;
  Columns<float> filter{{w, W}, {w + 3 * W, W}, {w + 6 * W, W}};
  const Column left = filter.next(W), centre = filter.next(W), right = filter.next(W);
  const Vec bias = f.bias ? load(f.bias + channel, n) : Vec{};
  const Vec low = splat(f.low), high = splat(f.high);
  Columns<T> x{row(s.x[0]), row(s.x[1]), row(s.x[2])};
  Cursor<T> y{static_cast<T*>(f.y) + channel, f.step};
  int64_t unread = s.width - s.first;
  Column in = x.next(n, (unread-- > 0) & (s.first == 0));
  Vec one = in.onto(bias, left), two{};  // sums over so many columns
  if (kStride == 1)
    in = x.next(n, unread-- > 0), two = in.onto(one, centre), one = in.onto(bias, left);
  for (int64_t count = s.count; count > 0; --count) {
    for (size_t i = 0; i < kStride * kStride * sizeof(T); i += 4)
      __builtin_prefetch(later.next(), 0, 2);
    if (kStride == 2) two = x.next(n, unread-- > 0).onto(one, centre);
    in = x.next(n, unread-- > 0);
    store(y.next(), clip(in.onto(two, right), low, high), n);
    if (kStride == 1) two = in.onto(one, centre);
    one = in.onto(bias, left);
  }
}

template <int kStride, class T>
[[gnu::noinline]] void depthwise_row(const Rows3 s, const Finish f) {
  Cursor<const T> later{s.x[2] ? static_cast<const T*>(s.x[2]) + s.ahead : static_cast<T*>(f.y),
                        kStride == 1 ? W : 64 / sizeof(T)};
  int64_t channel = 0;
  for (; channel + W <= f.channels; channel += W) slide<kStride>(s, f, channel, W, later);
  if (channel < f.channels) slide<kStride>(s, f, channel, f.channels % W, later);
}

void depthwise(const Rows3& s, const Finish& f) {
  with_type(f.half, [&]<class T>(T) {
    with_count<2>(s.stride, [&](auto stride) { depthwise_row<stride.value, T>(s, f); });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(DirectLoops, multiply, pack, depthwise)

}  // namespace kancil::simd
