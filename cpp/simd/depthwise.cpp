#include "simd/depthwise.h"

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// Fetches so many cells from some rows further on, since the hardware stops at each page.
template <int kCount, class T>
KANCIL_INLINE void fetch_later(const T* cell, int64_t step) {
  constexpr int kAhead = 1024 / W, kInLine = 64 / sizeof(T) / W;
  if (step == W) {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; i += kInLine) fetch_ahead(cell + i * W);
    return;
  }
  Cursor<const T> cells{cell + kAhead * step, step};
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) __builtin_prefetch(cells.next(), 0, 2);
}

// One line's work on a strip of positions, which are `held` in registers. They are sums that gain
// the taps' products, or for the weights' gradient the factors from which the taps gain.
template <int kTaps, int kStride, int kCount, class T, class Weight>
KANCIL_INLINE void apply(Vec (&held)[kCount], const T* column, int64_t step, int first, int end,
                         int lanes, Weight* weights, int64_t weight_step) {
  constexpr bool kCorrelates = __is_same(Weight, float);
  Vec taps[kTaps];
#pragma GCC unroll 8
  for (int k = 0; k < kTaps; ++k) taps[k] = kCorrelates ? Vec{} : load(weights + k * weight_step);
#pragma GCC unroll 40
  for (int j = 0; j < (kCount - 1) * kStride + kTaps; ++j, column += step) {
    if (j >= end) break;
    asm("" : "+r"(column));
    if (__builtin_expect(j < first, 0)) continue;
    Vec v = load(column, lanes);
    asm("" : "+v"(v));
#pragma GCC unroll 8
    for (int k = 0; k < kTaps; ++k)
      if (const int i = (j - k) / kStride; j >= k && (j - k) % kStride == 0 && i < kCount)
        kCorrelates ? taps[k] += v * held[i] : held[i] += v * taps[k];
  }
  if constexpr (kCorrelates)
#pragma GCC unroll 8
    for (int k = 0; k < kTaps; ++k, weights += weight_step) store(weights, load(weights) + taps[k]);
}

// Weights that may be written select their gradient.
template <int kTaps, int kStride, bool kWhole, class T, class Weight>
[[gnu::noinline]] void rows(const Stencil& stencil, const StencilPart& part, Weight* weights,
                            const StencilFinish& f, T* target) {
  constexpr bool kCorrelates = __is_same(Weight, float);
  constexpr int kCount = kIsa == Isa::avx512 ? 16 : kTaps > 3 ? 14 - kTaps : 10;
  const int64_t step = stencil.source_step, target_step = stencil.target_step,
                weight_step = stencil.weight_step;
  const int lanes = kWhole ? W : part.lanes & (W - 1);
  const bool bare = !f.addend && f.low == -kInf && f.high == kInf;
  for (const StencilRow* row = part.row; row != part.end; ++row)
    for (int at = 0; at < row->count; at += kCount) {
      const int shift = at * kStride, count = row->count - at;
      const T* source = static_cast<const T*>(part.source) + row->source + shift * step;
      T* cell = target + row->target + at * target_step;
      fetch_later<kCount>(cell, target_step);
      Vec held[kCount];
      const Vec bias = f.bias ? load(f.bias) : Vec{};
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) held[i] = kCorrelates ? Vec{} : bias;
#pragma GCC unroll 16
      for (int i = 0; i < kCount * kCorrelates; ++i, cell += target_step) {
        if (i >= count) break;
        held[i] = load(cell, lanes);
      }
      const Line* line = stencil.lines + row->line;
      fetch_later<kCount * kStride>(source, step);
      if (kStride > 1 && row->lines > 1)
        fetch_later<kCount * kStride>(source + line[1].source, step);
      for (const Line* last = line + row->lines; line != last; ++line) {
        const int first = line->first - shift, end = line->end - shift;
        const T* column = source + line->source;
        Weight* taps = weights + line->weight;
        if (line->taps == kTaps)
          apply<kTaps, kStride>(held, column, step, first, end, lanes, taps, weight_step);
        else
          apply<kTaps - 1, kStride>(held, column, step, first, end, lanes, taps, weight_step);
      }
      if (kCorrelates) continue;
      if (f.gate) {
        const T* gate = static_cast<const T*>(f.gate) + (cell - target);
        const Vec low = gate_bound(splat(f.low)), high = gate_bound(splat(f.high));
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i, gate += target_step) {
          if (i >= count) break;
          const Vec v = load(gate, lanes);
          held[i] = (v <= low) | (v >= high) ? Vec{} : held[i];
        }
      } else if (!bare) {
        const T* addend = f.addend ? static_cast<const T*>(f.addend) + (cell - target) : nullptr;
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) {
          if (addend && i < count) held[i] += load(addend + i * target_step, lanes);
          held[i] = clip(held[i], splat(f.low), splat(f.high));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i, cell += target_step) {
        if (i >= count) break;
        store(cell, held[i], lanes);
      }
    }
}

template <class Weight>
void run(const Stencil& s, const StencilPart& part, Weight* weights, const StencilFinish& f,
         void* target) {
  with_type(s.half, [&]<class T>(T) {
    with_count<4>(4 - (s.taps - 1) / 2, [&](auto index) {
      with_count<2>(s.stride, [&](auto stride) {
        with_flag(part.lanes == W, [&](auto whole) {
          rows<kLineTaps[index.value - 1], stride.value, decltype(whole){}>(
              s, part, weights, f, static_cast<T*>(target));
        });
      });
    });
  });
}

void correlate(const Stencil& s, const StencilPart& part, float* weights, const void* target) {
  run(s, part, weights, {}, const_cast<void*>(target));
}

}  // namespace

KANCIL_EXPORT_LOOPS(DepthwiseLoops, run<const float>, correlate)

}  // namespace kancil::simd
