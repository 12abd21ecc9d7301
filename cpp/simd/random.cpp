#include "simd/random.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

using Words = uint64_t __attribute__((vector_size(4 * W)));

[[gnu::flatten]] void bernoulli(const Bernoulli& draw, int64_t first, int64_t count, float* to) {
  const Vec probability = splat(draw.probability), value = splat(draw.value);
  Words even;
  for (int i = 0; i < W / 2; ++i) even[i] = draw.key + (first + 2 * i) * kGolden;
  each_vector(count, [&](int64_t i, int n) {
    const Ints bits = Ints((mix(even) & 0xffffff) | (mix(even + kGolden) & 0xffffff) << 32);
    store(to + i, __builtin_convertvector(bits, Vec) * 0x1p-24f < probability ? value : Vec{}, n);
    even += W * kGolden;
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(RandomLoops, bernoulli)

}  // namespace kancil::simd
