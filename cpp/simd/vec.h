// The vector type of the instruction set being compiled. Only sources in this folder include it.
//
// Everything they define must have internal linkage, and they must use no inline function of the
// standard library: the linker would keep one copy, possibly with instructions this CPU lacks.
#pragma once

#include <immintrin.h>

#include "simd/simd.h"

// Defines this build's table, from its members' initializers.
#define KANCIL_EXPORT_LOOPS(Table, ...)    \
  template <>                              \
  const Table& built<Table, kIsa>() {      \
    static const Table table{__VA_ARGS__}; \
    return table;                          \
  }

#define KANCIL_INLINE [[gnu::always_inline]] inline

namespace kancil::simd {
namespace {

constexpr Isa kIsa = Isa::KANCIL_ISA;
constexpr int W = lanes_of(kIsa);
using Vec = float __attribute__((vector_size(4 * W)));
using Ints = int32_t __attribute__((vector_size(4 * W)));
using Half = uint16_t;
constexpr float kInf = __builtin_inff();

KANCIL_INLINE Vec splat(float value) { return value - Vec{}; }
KANCIL_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
KANCIL_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Loads and stores take the first `n` lanes. A load zeroes the others.
#if defined(__AVX512F__)
KANCIL_INLINE __mmask16 first(int n) { return (1u << n) - 1; }
KANCIL_INLINE Vec load(const float* p, int n = W) {
  return n == W ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps(first(n), p);
}
KANCIL_INLINE void store(float* p, Vec v, int n = W) {
  n == W ? _mm512_storeu_ps(p, v) : _mm512_mask_storeu_ps(p, first(n), v);
}
KANCIL_INLINE Vec load(const Half* p, int n = W) {
  const __m256i bits = n == W ? _mm256_loadu_epi16(p) : _mm256_maskz_loadu_epi16(first(n), p);
  return Vec(Ints(_mm512_maskz_cvtepu16_epi32(0xffff, bits)) << 16);
}
KANCIL_INLINE void store(Half* p, Vec v, int n = W) {
  const auto bits = __m256i(_mm512_cvtneps_pbh(v));
  n == W ? _mm256_storeu_epi16(p, bits) : _mm256_mask_storeu_epi16(p, first(n), bits);
}
// An aligned store that goes past the cache, and so need not read the line first.
KANCIL_INLINE void stream(float* p, Vec v) { _mm512_stream_ps(p, v); }
KANCIL_INLINE void stream(Half* p, Vec v) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(p), __m256i(_mm512_cvtneps_pbh(v)));
}
KANCIL_INLINE Vec sqrt(Vec v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
// With the operands in this order, a NaN in v comes through.
KANCIL_INLINE Vec at_least(Vec v, Vec low) { return _mm512_maskz_max_ps(0xffff, low, v); }
KANCIL_INLINE Vec at_most(Vec v, Vec high) { return _mm512_maskz_min_ps(0xffff, high, v); }
// One bit per lane: whether it is NaN or strictly between the bounds.
KANCIL_INLINE uint16_t inside(Vec v, Vec low, Vec high) {
  return _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(v, low, _CMP_NLE_UQ), v, high, _CMP_NGE_UQ);
}
KANCIL_INLINE Vec keep(Vec v, uint16_t bits) { return _mm512_maskz_mov_ps(bits, v); }
#else
#if defined(__AVX2__)
constexpr Ints kLane = {0, 1, 2, 3, 4, 5, 6, 7};
KANCIL_INLINE Vec load(const float* p, int n = W) {
  return n == W ? _mm256_loadu_ps(p) : _mm256_maskload_ps(p, __m256i(kLane < n));
}
// In pieces, since AMD's processors take tens of cycles over AVX2's masked store.
KANCIL_INLINE void store(float* p, Vec v, int n = W) {
  if (n == W) return _mm256_storeu_ps(p, v);
  __m128 rest = _mm256_castps256_ps128(v);
  if (n & 4) _mm_storeu_ps(p, rest), rest = _mm256_extractf128_ps(v, 1), p += 4;
  if (n & 2) _mm_storeu_si64(p, __m128i(rest)), rest = _mm_movehl_ps(rest, rest), p += 2;
  if (n & 1) *p = rest[0];
}
KANCIL_INLINE void stream(float* p, Vec v) { _mm256_stream_ps(p, v); }
KANCIL_INLINE Vec sqrt(Vec v) { return _mm256_sqrt_ps(v); }
KANCIL_INLINE Vec at_least(Vec v, Vec low) { return _mm256_max_ps(low, v); }
KANCIL_INLINE Vec at_most(Vec v, Vec high) { return _mm256_min_ps(high, v); }
KANCIL_INLINE uint16_t inside(Vec v, Vec low, Vec high) {
  return _mm256_movemask_ps(
      _mm256_and_ps(_mm256_cmp_ps(v, low, _CMP_NLE_UQ), _mm256_cmp_ps(v, high, _CMP_NGE_UQ)));
}
#else
KANCIL_INLINE Vec load(const float* p, int n = W) {
  if (n == W) return _mm_loadu_ps(p);
  return Vec{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
}
KANCIL_INLINE void store(float* p, Vec v, int n = W) {
  if (n == W) return _mm_storeu_ps(p, v);
  for (int i = 0; i < W - 1; ++i)
    if (i < n) p[i] = v[i];
}
KANCIL_INLINE void stream(float* p, Vec v) { _mm_stream_ps(p, v); }
KANCIL_INLINE Vec sqrt(Vec v) { return _mm_sqrt_ps(v); }
KANCIL_INLINE Vec at_least(Vec v, Vec low) { return _mm_max_ps(low, v); }
KANCIL_INLINE Vec at_most(Vec v, Vec high) { return _mm_min_ps(high, v); }
KANCIL_INLINE uint16_t inside(Vec v, Vec low, Vec high) {
  return _mm_movemask_ps(_mm_and_ps(_mm_cmpnle_ps(v, low), _mm_cmpnge_ps(v, high)));
}
#endif
// Looking a mask up takes half the instructions of spreading its bits.
constexpr struct LaneMasks {
  alignas(Ints) int32_t of[1 << W][W];
  constexpr LaneMasks() {
    for (int i = 0; i < W << W; ++i) of[i / W][i % W] = -(i / W >> i % W & 1);
  }
} kLaneMasks;
KANCIL_INLINE Vec keep(Vec v, uint16_t bits) {
  return Vec(Ints(v) & *reinterpret_cast<const Ints*>(kLaneMasks.of[uint8_t(bits) % (1 << W)]));
}
#endif

// A whole vector goes past the cache if `streams`; `finish_stores` must then follow the last.
template <class T>
KANCIL_INLINE void store(T* p, Vec v, int n, bool streams) {
  streams&& n == W ? stream(p, v) : store(p, v, n);
}
KANCIL_INLINE void finish_stores(bool streams) {
  if (streams) _mm_sfence();
}

// The hardware prefetcher stops at each 4 KiB page, which leaves one core short of its bandwidth.
template <class... T>
KANCIL_INLINE void fetch_ahead(const T*... streams) {
  (__builtin_prefetch(reinterpret_cast<const char*>(streams) + 4096, 0, 2), ...);
}

// Steps through memory. The compiler would otherwise keep an unrolled loop's addresses on the
// stack.
template <class T>
struct Cursor {
  T* at;
  int64_t step;
  KANCIL_INLINE T* next() {
    T* here = at;
    at += step;
    asm("" : "+r"(at));
    return here;
  }
};

// Calls body(T{}) with the element type.
template <class Body>
KANCIL_INLINE void with_type([[maybe_unused]] bool half, Body body) {
#if defined(__AVX512F__)
  if (half) return body(Half{});
#endif
  body(float{});
}

template <bool kValue>
struct Flag {
  constexpr operator bool() const { return kValue; }
};

// Calls body(flag) with a flag that is a constant, to keep a test out of a loop.
template <class Body>
KANCIL_INLINE void with_flag(bool value, Body body) {
  value ? body(Flag<true>{}) : body(Flag<false>{});
}

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

// Calls body(Count<count>), for a count from 1 to kMost.
template <int kMost, class Body>
KANCIL_INLINE void with_count(int64_t count, Body body) {
  if constexpr (kMost > 1)
    if (count < kMost) return with_count<kMost - 1>(count, body);
  body(Count<kMost>{});
}

// Calls body(offset, lanes) for each vector of an array.
template <class Body>
[[gnu::flatten]] inline void each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + W <= count; i += W) body(i, W);
  if (i < count) body(i, static_cast<int>(count - i) & (W - 1));
}

KANCIL_INLINE Vec first_lanes(Vec v, int n) { return n == W ? v : keep(v, (1u << n) - 1); }

template <int kStep = W / 2, class Combine>
KANCIL_INLINE float fold(Vec v, Combine combine) {
  Ints partner;
  for (int i = 0; i < W; ++i) partner[i] = i ^ kStep;
  v = combine(v, __builtin_shuffle(v, partner));
  if constexpr (kStep > 1) return fold<kStep / 2>(v, combine);
  return v[0];
}

KANCIL_INLINE float total(Vec v) {
  return fold(v, [](Vec a, Vec b) { return a + b; });
}

KANCIL_INLINE Vec clip(Vec v, Vec low, Vec high) { return at_most(at_least(v, low), high); }

}  // namespace
}  // namespace kancil::simd
