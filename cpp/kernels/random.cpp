// Random numbers from a counter: element i of a draw depends only on the state and on i.
#include <cmath>
#include <numbers>

#include "kernels/kernel.h"

namespace kancil {
namespace {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The output function of the SplitMix64 generator.
uint64_t mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// In [0, 1), from the low 24 bits.
float unit(uint64_t bits) { return static_cast<int32_t>(bits & 0xffffff) * 0x1p-24f; }

// The state is two 64-bit words: a seed, and the number of draws so far. Each stream has
// numbers of its own for the same state.
template <class Sample>
Kernel draw(const Problem& p, Sample sample) {
  const int64_t total = p.op.outputs[0].count();
  const uint64_t stream = mix(p.op.number("stream"));
  return {"kancil:random", p.inputs, p.op.outputs, [=](const Call& call) {
            const uint64_t seed = call.in<uint64_t>(0)[0], draws = call.in<uint64_t>(0)[1] + 1;
            const uint64_t key = mix((mix(seed + kGolden) ^ stream) + draws * kGolden);
            float* out = call.out(0);
            parallel_spans(total, [=](int64_t at, int64_t count) {
              for (int64_t i = at; i < at + count; ++i) out[i] = sample(mix(key + i * kGolden));
            });
            call.out<uint64_t>(1)[0] = seed;
            call.out<uint64_t>(1)[1] = draws;
          }};
}

Kernel random(const Problem& p) {
  const std::string& distribution = p.op.text("distribution");
  const float a = p.op.number("a"), b = p.op.number("b");
  if (distribution == "bernoulli")
    return draw(p, [=](uint64_t bits) { return b * (unit(bits) < a); });
  if (distribution == "uniform")
    return draw(p, [=, top = std::nextafter(b, a)](uint64_t bits) {
      return std::min<float>(a + (double{b} - a) * unit(bits), top);
    });
  return draw(p, [=](uint64_t bits) {
    const float radius = std::sqrt(-2 * std::log(1 - unit(bits)));
    return a + b * radius * std::cos(2 * std::numbers::pi_v<float> * unit(bits >> 32));
  });
}

const Family kRandom("random", 0, random);

}  // namespace
}  // namespace kancil
