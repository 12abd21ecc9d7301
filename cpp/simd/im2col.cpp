#include "simd/im2col.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// Calls move(cell of the tile, cell of the image, lanes, padding) for each vector of each run.
template <class Move>
KANCIL_INLINE void each_run(const Windows w, Move move) {
  int64_t column = 0;
  for (const Run* run = w.runs; run != w.end; column += run++->length) {
    const Run r = *run;
    if (r.length < 4 * W) {
      each_vector(r.length, [&](int64_t i, int n) {
        for (int64_t k = 0; k < w.count; ++k)
          move(column + i + k * w.pitch, r.offset + i + k * w.step, n, r.padding);
      });
      continue;
    }
    for (int64_t k = 0; k < w.count; ++k)
      each_vector(r.length, [&](int64_t i, int n) {
        move(column + i + k * w.pitch, r.offset + i + k * w.step, n, r.padding);
      });
  }
}

[[gnu::flatten]] void gather(float* rows, const float* image, const Windows& windows) {
  each_run(windows, [=](int64_t cell, int64_t at, int n, bool padding) {
    store(rows + cell, padding ? Vec{} : load(image + at, n));
  });
}

[[gnu::flatten]] void scatter(const float* rows, float* image, const Windows& windows) {
  each_run(windows, [=](int64_t cell, int64_t at, int n, bool padding) {
    if (!padding) store(image + at, load(image + at, n) + load(rows + cell, n), n);
  });
}

KANCIL_INLINE Vec words_of(Vec value, Vec, float) { return value; }

#if defined(__AVX512F__)
KANCIL_INLINE Vec words_of(Vec low, Vec high, Half) {
  const auto widened = [](Vec v) {
    return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(_mm512_cvtneps_pbh(v))));
  };
  return Vec(widened(low) | widened(high) << 16);
}
#endif

[[gnu::flatten]] void pad_line(const float* const* lines, int64_t width, int64_t first,
                               int64_t count, bool half, float* words) {
  const int64_t begin = least(first < 0 ? -first : 0, count), end = least(width - first, count);
  const float *low = lines[0], *high = half ? lines[1] : nullptr;
  for (int64_t i = 0; i < begin; i += W) store(words + i, Vec{});
  with_type(half, [&]<class T>(T) {
    each_vector(end > begin ? end - begin : 0, [&](int64_t i, int n) {
      const auto read = [&](const float* line) {
        return line ? load(line + first + begin + i, n) : Vec{};
      };
      store(words + begin + i, words_of(read(low), read(high), T{}));
    });
  });
  for (int64_t i = end > begin ? end : begin; i < count; i += W) store(words + i, Vec{});
}

}  // namespace

KANCIL_EXPORT_LOOPS(Im2colLoops, gather, scatter, pad_line)

}  // namespace kancil::simd
