#include "simd/shuffle.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

[[gnu::flatten]] void pick(const void* from, void* to, int64_t positions, int64_t step,
                           const Pick* picks, int64_t count, bool half, bool streams) {
  with_type(half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(from);
    T* out = static_cast<T*>(to);
    // Up to four picks stay in registers; any more are merged in further passes.
    Ints picked = {};
    for (int64_t first = 0; first < count; first += 4)
      with_count<4>(count - first, [&](auto held) {
        constexpr int kCount = held.value;
        Ints lanes[kCount];
        const T* sources[kCount];
        for (int k = 0; k < kCount; ++k) {
          lanes[k] = Ints(load(reinterpret_cast<const float*>(picks[first + k].from)));
          sources[k] = in + picks[first + k].offset;
          picked |= lanes[k] >= 0;
        }
        with_flag(first > 0, [&, picked, past = streams && first + 4 >= count](auto merges) {
          for (int64_t i = 0; i < positions * step; i += step) {
            Vec v = merges ? load(out + i) : __builtin_shuffle(load(sources[0] + i), lanes[0]);
#pragma GCC unroll 4
            for (int k = !merges; k < kCount; ++k)
              v = lanes[k] < 0 ? v : __builtin_shuffle(load(sources[k] + i), lanes[k]);
            store(out + i, Vec(Ints(v) & picked), W, past);
          }
        });
      });
  });
  finish_stores(streams);
}

}  // namespace

KANCIL_EXPORT_LOOPS(ShuffleLoops, pick)

}  // namespace kancil::simd
