#include "simd/shuffle.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

KANCIL_INLINE Ints lanes_at(const int32_t* p) {
  return Ints(load(reinterpret_cast<const float*>(p)));
}

// Up to four picks stay in registers; any more are merged in further passes.
template <int kCount, class T>
KANCIL_INLINE void pass(const T* in, T* out, int64_t end, int64_t step, const Shuffle s,
                        int64_t first) {
  Ints taken[kCount];
  const T* sources[kCount];
  for (int k = 0; k < kCount; ++k) {
    taken[k] = lanes_at(s.picks[first + k].taken);
    sources[k] = in + s.picks[first + k].offset;
  }
  const Ints from = lanes_at(s.from), used = from >= 0;
  const bool last = first + kCount == s.count;
  with_flag(first > 0, [&](auto merges) {
    for (int64_t i = 0; i < end; i += step) {
      __builtin_prefetch(in + s.ahead + i, 0, 2);
      Vec v = load((merges ? out : sources[0]) + i);
#pragma GCC unroll 4
      for (int k = !merges; k < kCount; ++k) v = taken[k] < 0 ? load(sources[k] + i) : v;
      if (last) v = Vec(Ints(__builtin_shuffle(v, from)) & used);
      store(out + i, v, W, last && s.streams);
    }
  });
}

[[gnu::flatten]] void pick(const void* in, void* out, int64_t positions, int64_t step,
                           const Shuffle& s) {
  with_type(s.half, [&]<class T>(T) {
    for (int64_t first = 0; first < s.count; first += 4)
      with_count<4>(s.count - first, [&](auto held) {
        pass<held.value>(static_cast<const T*>(in), static_cast<T*>(out), positions * step, step, s,
                         first);
      });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(ShuffleLoops, pick)

}  // namespace kancil::simd
