#include "simd/update.h"

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// Moves the parameter against direction(gradient, offset, lanes).
template <class Direction>
KANCIL_INLINE void descend(const UpdateSpan s, Direction direction) {
  each_vector(s.count, [=](int64_t i, int n) {
    const Vec p = load(s.from[0] + i, n);
    Vec g = s.gradient_scale * load(s.gradient + i, n);
    if (s.decay != 0) g += s.decay * p;
    const Vec start = s.shrink != 0 ? p - s.shrink * p : p;
    store(s.to[0] + i, start - s.rate * direction(g, i, n), n);
  });
}

// State whose gradient has died decays into subnormal numbers, which are slow, and stays there.
KANCIL_INLINE Vec flushed(Vec v) { return abs(v) < 1.17549435e-38f ? Vec{} : v; }

[[gnu::flatten]] void sgd(const UpdateSpan& s, float momentum, float dampening, bool nesterov) {
  if (!s.from[1]) return descend(s, [](Vec g, int64_t, int) { return g; });
  descend(s, [=, from = s.from[1], to = s.to[1]](Vec g, int64_t i, int n) {
    const Vec moment = flushed(momentum * load(from + i, n) + (1 - dampening) * g);
    store(to + i, moment, n);
    return nesterov ? g + momentum * moment : moment;
  });
}

[[gnu::flatten]] void adam(const UpdateSpan& span, float beta_1, float beta_2, float correction,
                           float epsilon) {
  descend(span, [=, s = span](Vec g, int64_t i, int n) {
    const Vec m = flushed(beta_1 * load(s.from[1] + i, n) + (1 - beta_1) * g);
    const Vec v = flushed(beta_2 * load(s.from[2] + i, n) + (1 - beta_2) * g * g);
    store(s.to[1] + i, m, n);
    store(s.to[2] + i, v, n);
    // The padding of packed weights must stay zero even when epsilon is.
    return m == 0 ? m : m / (sqrt(v) * correction + epsilon);
  });
}

[[gnu::flatten]] void root_scaled(const UpdateSpan& s, float kept, float added, float epsilon) {
  descend(s, [=, from = s.from[1], to = s.to[1]](Vec g, int64_t i, int n) {
    const Vec squares = flushed(kept * load(from + i, n) + added * g * g);
    store(to + i, squares, n);
    return g == 0 ? g : g / sqrt(squares + epsilon);
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(UpdateLoops, sgd, adam, root_scaled)

}  // namespace kancil::simd
