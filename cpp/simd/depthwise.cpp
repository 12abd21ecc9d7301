#include "simd/depthwise.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// Calls body(start, Count<n>) over [0, total) in near-equal groups of at most kMost.
template <int kMost, class Body>
KANCIL_INLINE void in_groups(int64_t total, Body body) {
  const int64_t groups = (total + kMost - 1) / kMost, size = (total + groups - 1) / groups;
  for (int64_t start = 0; start < total; start += size)
    with_count<kMost>(least(size, total - start), [&](auto count) { body(start, count); });
}

[[gnu::flatten]] void fill(const void* data, const Box& from, float* tile, const int64_t* size,
                           const int64_t* corner) {
  const Box box = from;
  const int64_t width = size[2];
  with_type(box.half, [&]<class T>(T) {
    for (int64_t d = -corner[0]; d < size[0] - corner[0]; ++d)
      for (int64_t h = -corner[1]; h < size[1] - corner[1]; ++h, tile += width * W) {
        int64_t w = 0;
        if (d >= 0 && d < box.size[0] && h >= 0 && h < box.size[1] && box.size[2] > 0) {
          const T* row = static_cast<const T*>(data) + d * box.step[0] + h * box.step[1];
          for (const int64_t start = corner[2]; w < start; ++w) store(tile + w * W, Vec{});
          for (int64_t i = box.size[2]; i > 0; --i, ++w, row += box.step[2]) {
            fetch_ahead(row);
            store(tile + w * W, load(row, box.lanes));
          }
        }
        for (; w < width; ++w) store(tile + w * W, Vec{});
      }
  });
}

// kCount positions of each row, from column w. A kStep of 0 allows any step and any lanes.
template <int kCount, int kStep, class T>
[[gnu::noinline]] void columns(const Stencil& stencil, const float* weights, Vec start, T* data,
                               const Box& to, int64_t w) {
  const Stencil s = stencil;
  const Box box = to;
  const int64_t step = kStep ? kStep : s.step[2];
  for (int64_t d = 0; d < box.size[0]; ++d) {
    const float* in = s.tile + d * s.step[0] + w * step;
    T* out = data + d * box.step[0] + w * box.step[2];
    for (int64_t h = box.size[1]; h > 0; --h, in += s.step[1], out += box.step[1]) {
      Vec sums[kCount];
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) sums[i] = start;
      for (int64_t t = 0; t < s.taps; ++t) {
        const Vec weight = load(weights + s.weight[t]);
        const float* tap = in + s.offset[t];
        asm("" : "+r"(tap));  // so that each load has one register and a constant
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) sums[i] += weight * load(tap + i * step);
      }
      Cursor<T> cells{out, box.step[2]};
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) store(cells.next(), sums[i], kStep ? W : box.lanes);
    }
  }
}

void convolve(const Stencil& s, const float* weights, const float* bias, void* data,
              const Box& box) {
  const Vec start = bias ? load(bias, box.lanes) : Vec{};
  with_type(box.half, [&]<class T>(T) {
    with_count<3>(box.lanes == W ? s.step[2] / W : 3, [&](auto stride) {
      constexpr int kStep = stride.value < 3 ? stride.value * W : 0;
      in_groups<14>(box.size[2], [&](int64_t w, auto count) {
        columns<count.value, kStep>(s, weights, start, static_cast<T*>(data), box, w);
      });
    });
  });
}

[[gnu::flatten]] void correlate(const Stencil& stencil, float* weights, const void* data,
                                const Box& from) {
  const Stencil s = stencil;
  const Box box = from;
  with_type(box.half, [&]<class T>(T) {
    in_groups<9>(s.taps, [&](int64_t t, auto count) {
      Vec sums[count.value] = {};
      const int64_t* offset = s.offset + t;
      for (int64_t d = 0; d < box.size[0]; ++d)
        for (int64_t h = 0; h < box.size[1]; ++h) {
          const float* in = s.tile + d * s.step[0] + h * s.step[1];
          const T* dy = static_cast<const T*>(data) + d * box.step[0] + h * box.step[1];
          for (int64_t w = box.size[2]; w > 0; --w, in += s.step[2], dy += box.step[2]) {
            const Vec g = load(dy, box.lanes);
#pragma GCC unroll 16
            for (int i = 0; i < count.value; ++i) sums[i] += g * load(in + offset[i]);
          }
        }
#pragma GCC unroll 16
      for (int i = 0; i < count.value; ++i)
        store(weights + s.weight[t + i], load(weights + s.weight[t + i]) + sums[i]);
    });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(DepthwiseLoops, fill, convolve, correlate)

}  // namespace kancil::simd
