// Draws of random numbers, each of which depends only on the state before it.
#include "simd/random.h"

#include <cmath>
#include <numbers>

#include "kernels/kernel.h"

namespace kancil {
namespace {

using simd::kGolden, simd::mix;

// In [0, 1), from the low 24 bits.
float unit(uint64_t bits) { return static_cast<int32_t>(bits & 0xffffff) * 0x1p-24f; }

// The state is two 64-bit words: a seed, and the number of draws so far. Each stream has
// numbers of its own for the same state. It calls fill(key, offset, count, output).
template <class Fill>
Kernel draw(const Problem& p, Fill fill) {
  const int64_t total = p.op.outputs[0].count();
  const uint64_t stream = mix<uint64_t>(p.op.number("stream"));
  return {"kancil:random", p.inputs, p.op.outputs, [=](const Call& call) {
            const uint64_t seed = call.in<uint64_t>(0)[0], draws = call.in<uint64_t>(0)[1] + 1;
            const uint64_t key = mix((mix(seed + kGolden) ^ stream) + draws * kGolden);
            parallel_spans(
                total, [&](int64_t at, int64_t count) { fill(key, at, count, call.out(0) + at); });
            call.out<uint64_t>(1)[0] = seed;
            call.out<uint64_t>(1)[1] = draws;
          }};
}

template <class Sample>
Kernel draw_each(const Problem& p, Sample sample) {
  return draw(p, [=](uint64_t key, int64_t at, int64_t count, float* to) {
    for (int64_t i = 0; i < count; ++i) to[i] = sample(mix(key + (at + i) * kGolden));
  });
}

Kernel random(const Problem& p) {
  const std::string& distribution = p.op.text("distribution");
  const float a = p.op.number("a"), b = p.op.number("b");
  if (distribution == "key")
    return draw(p, [](uint64_t key, int64_t, int64_t, void* to) { copy_bytes(to, &key, 8); });
  if (distribution == "bernoulli")
    return draw(p, [=](uint64_t key, int64_t at, int64_t count, float* to) {
      simd::loops<simd::RandomLoops>().bernoulli({key, a, b}, at, count, to);
    });
  if (distribution == "uniform")
    return draw_each(p, [=, top = std::nextafter(b, a)](uint64_t bits) {
      return std::min<float>(a + (double{b} - a) * unit(bits), top);
    });
  return draw_each(p, [=](uint64_t bits) {
    const float radius = std::sqrt(-2 * std::log(1 - unit(bits)));
    return a + b * radius * std::cos(2 * std::numbers::pi_v<float> * unit(bits >> 32));
  });
}

const Family kRandom("random", 0, random);

}  // namespace
}  // namespace kancil
