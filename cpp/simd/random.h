// Random numbers from a counter: element i of a draw depends only on its key and on i.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The output function of the SplitMix64 generator, for a number or a vector of them.
template <class Bits>
static inline Bits mix(Bits z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// An element is `value` with this probability, and else 0.
struct Bernoulli {
  uint64_t key;
  float probability, value;
};

struct RandomLoops {
  void (*bernoulli)(const Bernoulli&, int64_t first, int64_t count, float* to);
};

}  // namespace kancil::simd
