#include "simd/int8.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

constexpr int kPanel = 2 * W, kRows = 4;
using Words = int16_t __attribute__((vector_size(4 * W)));
using Unsigned = uint16_t __attribute__((vector_size(4 * W)));
using Bytes = uint8_t __attribute__((vector_size(2 * W)));

#if defined(__AVX512F__)
using Raw = __m512i;
#define INTRINSIC(name) _mm512_##name
#elif defined(__AVX2__)
using Raw = __m256i;
#define INTRINSIC(name) _mm256_##name
#else
using Raw = __m128i;
#define INTRINSIC(name) _mm_##name
#endif

template <class T>
KANCIL_INLINE T read(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

KANCIL_INLINE Ints pair_sums(Words a, Words b) {
  return Ints(INTRINSIC(madd_epi16)(Raw(a), Raw(b)));
}
KANCIL_INLINE Words low_pairs(Words a, Words b) {
  return Words(INTRINSIC(unpacklo_epi16)(Raw(a), Raw(b)));
}
KANCIL_INLINE Words high_pairs(Words a, Words b) {
  return Words(INTRINSIC(unpackhi_epi16)(Raw(a), Raw(b)));
}
KANCIL_INLINE Vec floats(Ints v) { return __builtin_convertvector(v, Vec); }

KANCIL_INLINE Ints rounded(Vec v) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtps_epi32(0xffff, v));
#else
  return Ints(INTRINSIC(cvtps_epi32)(v));
#endif
}

KANCIL_INLINE Words load_words(const uint8_t* p, int64_t n = kPanel) {
  Bytes bytes = {};
  n == kPanel ? void(bytes = read<Bytes>(p)) : void(__builtin_memcpy(&bytes, p, n));
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu8_epi16(__m256i(bytes)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi16(__m128i(bytes)));
#else
  return __builtin_convertvector(bytes, Words);
#endif
}

KANCIL_INLINE void store_words(uint8_t* p, Words v, int64_t n) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto bytes =
      _mm_packus_epi16(_mm256_castsi256_si128(Raw(v)), _mm256_extracti128_si256(Raw(v), 1));
#else
  const auto bytes = __builtin_convertvector(v, Bytes);
#endif
  n == kPanel ? __builtin_memcpy(p, &bytes, kPanel) : __builtin_memcpy(p, &bytes, n);
}

// A panel of values, in slots.
struct Pair {
  Vec first, second;

  KANCIL_INLINE static Pair of(Words v) {
    return {floats(Ints(low_pairs(v, Words{}))), floats(Ints(high_pairs(v, Words{})))};
  }
  KANCIL_INLINE static Pair at(const float* p) { return {load(p), load(p + W)}; }
  KANCIL_INLINE Pair times(Pair gain, Pair plus) const {
    return {first * gain.first + plus.first, second * gain.second + plus.second};
  }
  KANCIL_INLINE Pair times(float gain, Pair plus) const { return times(all(gain), plus); }
  KANCIL_INLINE static Pair all(float value) { return {splat(value), splat(value)}; }
  KANCIL_INLINE Pair clipped(float low, float high) const {
    return {clip(first, splat(low), splat(high)), clip(second, splat(low), splat(high))};
  }
  // Of values from 0 to 255.
  KANCIL_INLINE Words codes() const {
    return Words(INTRINSIC(packs_epi32)(Raw(rounded(first)), Raw(rounded(second))));
  }
  KANCIL_INLINE void store_floats(float* p, int64_t n) const {
    for (int half = 0; half < 2 && half * W < n; ++half) {
      Ints order;
      for (int i = 0; i < W; ++i) order[i] = slot_of(half * W + i, W);
      store(p + half * W, __builtin_shuffle(first, second, order), least(W, n - half * W));
    }
  }
};

enum class Kind { codes, summed, floats };

template <Kind kKind>
KANCIL_INLINE void finish(const Windows& p, const Ending& e, Ints a, Ints b, int64_t channel,
                          int64_t to, int64_t n) {
  Pair y = Pair{floats(a), floats(b)}.times(Pair::at(p.gain + channel), Pair::at(p.bias + channel));
  if constexpr (kKind == Kind::floats) return y.store_floats(static_cast<float*>(p.y) + to, n);
  if constexpr (kKind == Kind::summed) {
    y = y.clipped(e.own_low, e.own_high);
    y = Pair{floats(rounded(y.first)), floats(rounded(y.second))}.times(
        e.own_gain,
        Pair::of(load_words(p.addend + to, n)).times(e.addend_gain, Pair::all(e.shift)));
  }
  store_words(static_cast<uint8_t*>(p.y) + to, y.clipped(e.low, e.high).codes(), n);
}

#if defined(__AVX2__)
KANCIL_INLINE Words byte_sums(Ints x, const char* w) {
  return Words(INTRINSIC(maddubs_epi16)(Raw(x), read<Raw>(w)));
}
#endif

template <Dots kDots>
KANCIL_INLINE void accumulate(Ints& sum, Ints x, const char* w) {
  if constexpr (kDots == Dots::widened) {
    sum += pair_sums(Words(x) & 255, read<Words>(w));
    sum += pair_sums(Words(Unsigned(x) >> 8), read<Words>(w + 4 * W));
  }
#if defined(__AVX2__)
  if constexpr (kDots == Dots::narrow || kDots == Dots::paired)
    sum += pair_sums(byte_sums(x, w), Words{} + 1);
#endif
#if defined(__AVX512F__)
  if constexpr (kDots == Dots::vnni)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(read<Ints>(w)));
#endif
  asm("" : "+v"(sum));  // or the compiler regroups the sums, and spills them
}

template <Dots kDots, Kind kKind, int kCount>
KANCIL_INLINE void dense_tile(const Windows& p, const Ending& e, int64_t m) {
  constexpr int kVector = (kDots == Dots::widened ? 8 : 4) * W;
  Ints sums[kCount][2];
  for (auto& row : sums) row[0] = read<Ints>(p.start), row[1] = read<Ints>(p.start + W);
  const auto* w = static_cast<const char*>(p.weights);
  const uint8_t* rows[kCount];
  for (int i = 0; i < kCount; ++i) rows[i] = p.x + p.from[m + i];
  // Far-apart rows escape the hardware's prefetcher.
  for (int i = 0; i < kCount && kKind != Kind::floats; ++i) {
    __builtin_prefetch(static_cast<uint8_t*>(p.y) + p.to[m + i], 1);
    if constexpr (kKind == Kind::summed) __builtin_prefetch(p.addend + p.to[m + i]);
  }
  for (const Stretch* s = p.stretches; s < p.stretches + p.stretch_count; ++s) {
    int64_t at = s->offset;
    const int64_t end = at + 4 * s->quads;
#if defined(__AVX2__)
    for (; kDots == Dots::paired && at + 4 < end; at += 8, w += 4 * kVector)
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const Ints a = read<int32_t>(rows[i] + at) + Ints{};
        const Ints b = read<int32_t>(rows[i] + at + 4) + Ints{};
        for (int j = 0; j < 2; ++j) {
          const Words both = byte_sums(a, w + j * kVector) + byte_sums(b, w + (j + 2) * kVector);
          sums[i][j] += pair_sums(both, Words{} + 1);
          asm("" : "+v"(sums[i][j]));
        }
      }
#endif
    for (; at < end; at += 4, w += 2 * kVector)
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const Ints x = read<int32_t>(rows[i] + at) + Ints{};
        accumulate<kDots>(sums[i][0], x, w), accumulate<kDots>(sums[i][1], x, w + kVector);
      }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i)
    finish<kKind>(p, e, sums[i][0], sums[i][1], 0, p.to[m + i], p.channels);
}

template <Dots kDots, Kind kKind>
void dense_panel(const Windows p) {
  const Ending e = *p.ending;
  int64_t m = 0;
  for (; m + kRows <= p.count; m += kRows) dense_tile<kDots, kKind, kRows>(p, e, m);
  for (; m < p.count; ++m) dense_tile<kDots, kKind, 1>(p, e, m);
}

template <class Body>
KANCIL_INLINE void with_kind(const Ending& e, Body body) {
  e.floats ? body.template operator()<Kind::floats>()
  : e.adds ? body.template operator()<Kind::summed>()
           : body.template operator()<Kind::codes>();
}

void dense(const Windows& p) {
  with_kind(*p.ending, [&]<Kind kKind> {
    p.dots == Dots::widened  ? dense_panel<Dots::widened, kKind>(p)
    : p.dots == Dots::paired ? dense_panel<Dots::paired, kKind>(p)
    : p.dots == Dots::narrow ? dense_panel<Dots::narrow, kKind>(p)
                             : dense_panel<Dots::vnni, kKind>(p);
  });
}

// kTaps is 0 for any number.
template <Kind kKind, int kTaps>
void depthwise_windows(const Windows p) {
  const Ending e = *p.ending;
  const int64_t taps = kTaps ? kTaps : p.stretch_count;
  int64_t known[kTaps + 1];
  for (int i = 0; i < kTaps; ++i) known[i] = p.stretches[i].offset;
  const auto offset = [&](int64_t i) { return kTaps ? known[i] : p.stretches[i].offset; };
  for (int64_t m = 0; m < p.count; ++m) {
    const auto* w = static_cast<const Words*>(p.weights);
    const uint8_t* x = p.x + p.from[m];
    for (int64_t c = 0, to = p.to[m]; c < p.channels; c += kPanel, x += kPanel) {
      Ints low = read<Ints>(p.start + c), high = read<Ints>(p.start + c + W);
#pragma GCC unroll 5
      for (int64_t i = 0; i < taps; i += 2, w += 2) {
        const Words a = load_words(x + offset(i)),
                    b = i + 1 < taps ? load_words(x + offset(i + 1)) : a;
        low += pair_sums(low_pairs(a, b), w[0]), high += pair_sums(high_pairs(a, b), w[1]);
      }
      finish<kKind>(p, e, low, high, c, to + c, least(kPanel, p.channels - c));
    }
  }
}

void depthwise(const Windows& p) {
  with_kind(*p.ending, [&]<Kind kKind> {
    p.stretch_count == 9 ? depthwise_windows<kKind, 9>(p) : depthwise_windows<kKind, 0>(p);
  });
}

template <class Body>
[[gnu::flatten]] inline void each_panel(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kPanel <= count; i += kPanel) body(i, kPanel);
  if (i < count) body(i, (count - i) & (kPanel - 1));
}

void mix(const Mixing& given) {
  const Mixing m = given;
  for (int64_t row = 0; row < m.rows; ++row)
    each_panel(m.width, [&](int64_t i, int64_t n) {
      const int64_t at = row * m.width + i;
      Pair y = Pair::all(m.shift);
      if (m.b) y = Pair::of(load_words(m.b + at, n)).times(m.b_gain, y);
      y = Pair::of(load_words(m.a + at, n)).times(m.a_gain, y);
      store_words(m.y + row * m.y_row + i, y.clipped(m.low, m.high).codes(), n);
    });
}

void pool(const uint8_t* const* rows, int64_t count, int64_t width, uint8_t* y, float gain,
          float shift) {
  each_panel(width, [&](int64_t i, int64_t n) {
    Words most = {};
    Ints low = {}, high = {};
    for (int64_t row = 0; row < count && !gain; ++row)
      most = Words(INTRINSIC(max_epi16)(Raw(most), Raw(load_words(rows[row] + i, n))));
    for (int64_t row = 0; row < count && gain; ++row) {
      const Words x = load_words(rows[row] + i, n);
      low += Ints(low_pairs(x, Words{})), high += Ints(high_pairs(x, Words{}));
    }
    if (gain)
      most = Pair{floats(low), floats(high)}.times(gain, Pair::all(shift)).clipped(0, 255).codes();
    store_words(y + i, most, n);
  });
}

bool quantize(const float* x, uint8_t* y, int64_t count, float scale, float zero) {
  Ints unordered = {}, order[2];
  for (int c = 0; c < kPanel; ++c) order[slot_of(c, W) / W][slot_of(c, W) % W] = c;
  each_panel(count, [&](int64_t i, int64_t n) {
    const Vec a = load(x + i, least(n, W)), b = n > W ? load(x + i + W, n - W) : Vec{};
    unordered |= (a != a) | (b != b);
    const Pair steps{__builtin_shuffle(a, b, order[0]) / scale,
                     __builtin_shuffle(a, b, order[1]) / scale};
    store_words(y + i, steps.clipped(-zero, 255 - zero).codes() + int16_t(zero), n);
  });
  return total(floats(unordered)) != 0;
}

void dequantize(const uint8_t* x, float* y, int64_t count, float scale, float zero) {
  for (int64_t i = 0; i < count; ++i) y[i] = (x[i] - zero) * scale;
}

}  // namespace

KANCIL_EXPORT_LOOPS(Int8Loops, dense, depthwise, mix, pool, quantize, dequantize)

}  // namespace kancil::simd
