#include "simd/softmax.h"

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// Calls body(each, across, first, lanes) for each vector of distributions. each(visit) calls
// visit(offset, lanes, class) for the classes, and across(v, combine) finishes a reduction over
// them: when the classes are adjacent, the lanes all belong to one distribution.
template <class Body>
KANCIL_INLINE void each_distribution(const Distributions d, Body body) {
  if (d.step == 1)
    return body(
        [&](auto visit) { each_vector(d.classes, [&](int64_t c, int n) { visit(c, n, c); }); },
        [](Vec v, auto combine) { return splat(fold(v, combine)); }, 0, 1);
  each_vector(d.count, [&](int64_t first, int n) {
    body(
        [&](auto visit) {
          for (int64_t c = 0; c < d.classes; ++c) visit(c * d.step + first, n, c);
        },
        [](Vec v, auto) { return v; }, first, n);
  });
}

constexpr auto kAdd = [](Vec a, Vec b) { return a + b; };

[[gnu::flatten]] void forward(const Distributions& d, const float* x, float* y, float* peaks,
                              float* log_sums) {
  each_distribution(d, [&](auto each, auto across, int64_t first, int count) {
    Vec peak = splat(-kInf), sum{};
    each([&](int64_t i, int n, int64_t) {
      peak = larger(first_lanes(splat(1), n) > 0 ? load(x + i, n) : peak, peak);
    });
    peak = across(peak, [](Vec a, Vec b) { return larger(a, b); });
    each([&](int64_t i, int n, int64_t) {
      const Vec e = first_lanes(exp<false>(load(x + i, n) - peak), n);
      store(y + i, e, n);
      sum += e;
    });
    sum = across(sum, kAdd);
    const Vec share = 1 / sum;
    each([&](int64_t i, int n, int64_t) { store(y + i, load(y + i, n) * share, n); });
    store(peaks + first, peak, count);
    store(log_sums + first, log(sum), count);
  });
}

[[gnu::flatten]] void backward(const Distributions& d, const float* dy, const float* y, float* dx) {
  each_distribution(d, [&](auto each, auto across, int64_t, int) {
    Vec dot{};
    each([&](int64_t i, int n, int64_t) { dot += load(dy + i, n) * load(y + i, n); });
    dot = across(dot, kAdd);
    each([&](int64_t i, int n, int64_t) {
      store(dx + i, load(y + i, n) * (load(dy + i, n) - dot), n);
    });
  });
}

[[gnu::flatten]] void cross_entropy(const Distributions& d, const Targets& t, const float* x,
                                    float* y, float* losses) {
  const bool adjacent = d.step == 1, dense = t.given || t.smoothing > 0;
  each_distribution(d, [&](auto each, auto across, int64_t first, int count) {
    const auto own = [&](const float* values) {
      return adjacent ? splat(*values) : load(values + first, count);
    };
    const Vec peak = own(t.peak), log_sum = own(t.log_sum),
              even = own(t.counted) * t.smoothing / float(d.classes);
    Vec scale{}, mass{}, loss{};
    if (t.given) {
      each([&](int64_t i, int n, int64_t) { scale += load(t.given + i, n); });
      scale = across(scale, kAdd);
      scale = scale == 0 ? scale : (1 - t.smoothing) / scale;
    }
    const auto target = [&](int64_t i, int n, int64_t c) {
      const Vec q = first_lanes(t.given ? scale * load(t.given + i, n) + even : even, n);
      return !t.weights ? q : q * (adjacent ? load(t.weights + c, n) : splat(t.weights[c]));
    };
    if (dense)
      each([&](int64_t i, int n, int64_t c) {
        const Vec q = target(i, n, c);
        mass += q;
        loss += q == 0 ? q : q * (log_sum - (load(x + i, n) - peak));
      });
    mass = across(mass, kAdd) + own(t.elsewhere);
    each([&](int64_t i, int n, int64_t c) {
      store(y + i, t.share * (mass * load(y + i, n) - (dense ? target(i, n, c) : Vec{})), n);
    });
    store(losses + first, across(loss, kAdd), count);
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(SoftmaxLoops, forward, backward, cross_entropy)

}  // namespace kancil::simd
