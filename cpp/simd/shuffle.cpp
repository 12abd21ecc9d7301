#include "simd/shuffle.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

void pick(const void* from, void* to, int64_t positions, int64_t step, const Pick* picks,
          int64_t count, bool half) {
  with_type(half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(from);
    T* out = static_cast<T*>(to);
    for (; positions > 0; --positions, in += step, out += step) {
      Vec v{};
      for (const Pick* p = picks; p != picks + count; ++p) {
        const Ints lanes = Ints(load(reinterpret_cast<const float*>(p->from)));
        v = lanes < 0 ? v : __builtin_shuffle(load(in + p->offset), lanes);
      }
      store(out, v);
    }
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(ShuffleLoops, pick)

}  // namespace kancil::simd
