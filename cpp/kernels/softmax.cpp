// Softmax and its cross-entropy, over the middle axis of (outer, classes, inner).
#include "simd/softmax.h"

#include <cmath>
#include <numeric>

#include "kernels/kernel.h"

namespace kancil {
namespace {

const simd::SoftmaxLoops& loops() { return simd::loops<simd::SoftmaxLoops>(); }

constexpr int64_t kRun = 256;  // distributions in one task, at most
constexpr int64_t kPitch = kRun + 16;

struct Extents {
  int64_t outer, classes, inner;

  Extents(const Shape& shape, size_t begin, size_t end)
      : outer(product(shape, 0, begin)),
        classes(product(shape, begin, end)),
        inner(product(shape, end)) {}

  int64_t tasks() const { return outer * ceil_div(inner, kRun); }

  // Calls body(distributions, their offset, the first one's index, task, thread).
  template <class Body>
  void each(Body body) const {
    const int64_t across = ceil_div(inner, kRun);
    parallel_for(tasks(), 4 * classes * std::min(inner, kRun), [&](int64_t task, int thread) {
      const int64_t row = task / across, column = task % across * kRun;
      body(simd::Distributions{classes, inner, std::min(kRun, inner - column)},
           row * classes * inner + column, row * inner + column, task, thread);
    });
  }
};

// The inputs are x, or for the gradient, y and dy.
Kernel softmax(const Problem& p) {
  const Extents extents(p.shape(0), p.op.number("begin"), p.op.number("end"));
  const bool gradient = p.inputs.size() == 2;
  return {"kancil:softmax", p.inputs, p.op.outputs, [=](const Call& call) {
            extents.each([&](const simd::Distributions& d, int64_t at, int64_t, int64_t, int) {
              float peak[kRun], log_sum[kRun];
              if (gradient)
                loops().backward(d, call.in(1) + at, call.in(0) + at, call.out(0) + at);
              else
                loops().forward(d, call.in(0) + at, call.out(0) + at, peak, log_sum);
            });
          }};
}

// Takes (x, targets, optional class weights) to the loss and its gradient for x. With q the
// smoothed target, the loss is -sum(weight * q * log p) / norm.
struct CrossEntropy {
  Extents extents;
  bool indexed, integers, weighted;
  double ignored;  // NaN for none
  float smoothing;
  size_t losses;
  std::optional<size_t> copies = {};  // room for each thread's logits and their gradient

  float weight(const Call& call, int64_t c) const { return weighted ? call.in(2)[c] : 1; }
  double label(const Call& call, int64_t i) const {
    return integers ? static_cast<double>(call.in<int32_t>(1)[i]) : call.in(1)[i];
  }

  // Checks the labels, and returns what the summed loss is divided by.
  double norm(const Call& call) const {
    const int64_t count = extents.outer * extents.inner;
    if (!indexed) return count;
    const auto is_class = [&](double value) {
      return value >= 0 && value < extents.classes && value == static_cast<int64_t>(value);
    };
    double* parts = call.temporary<double>(losses);
    std::atomic<bool> valid = true;
    parallel_for(ceil_div(count, kRun), 4 * kRun, [&](int64_t task, int) {
      double total = 0;
      for (int64_t i = task * kRun; i < std::min(count, (task + 1) * kRun); ++i) {
        const double value = label(call, i);
        if (value == ignored) continue;
        if (is_class(value))
          total += weight(call, value);
        else
          valid = false;
      }
      parts[task] = total;
    });
    for (int64_t i = 0; !valid && i < count; ++i)
      if (const double value = label(call, i); value != ignored && !is_class(value))
        fail("softmax_cross_entropy: label ", value, " at position ", i, " is not one of the ",
             extents.classes, " classes, 0 to ", extents.classes - 1);
    return std::accumulate(parts, parts + ceil_div(count, kRun), 0.0);
  }

  void operator()(const Call& call) const {
    const double divisor = norm(call);
    const float share = divisor == 0 ? 0 : 1 / divisor;
    double* parts = call.temporary<double>(losses);
    extents.each([&](simd::Distributions d, int64_t at, int64_t index, int64_t task, int thread) {
      float peak[kRun], log_sum[kRun], counted[kRun], on_label[kRun], loss[kRun];
      const float* x = call.in(0) + at;
      float* dx = call.out(1) + at;
      if (copies) {
        float* near = call.temporary(*copies) + 2 * thread * d.classes * kPitch;
        for (int64_t c = 0; c < d.classes; ++c)
          std::copy_n(x + c * d.step, kRun, near + c * kPitch);
        x = near, dx = near + d.classes * kPitch, d.step = kPitch;
      }
      for (int64_t i = 0; i < d.count; ++i) {
        counted[i] = !indexed || label(call, index + i) != ignored;
        on_label[i] =
            indexed && counted[i] ? (1 - smoothing) * weight(call, label(call, index + i)) : 0;
      }
      loops().forward(d, x, dx, peak, log_sum);
      loops().cross_entropy(d,
                            {indexed ? nullptr : call.in(1) + at, weighted ? call.in(2) : nullptr,
                             smoothing, share, counted, on_label, peak, log_sum},
                            x, dx, loss);
      double total = 0;
      for (int64_t i = 0; i < d.count; ++i) {
        // A NaN spoils the gradient even where the label is ignored, so it must show in the loss.
        total += std::isnan(log_sum[i]) ? log_sum[i] : loss[i];
        if (on_label[i] == 0) continue;
        const int64_t cell = static_cast<int64_t>(label(call, index + i)) * d.step + i;
        total += on_label[i] * (log_sum[i] - (x[cell] - peak[i]));
        dx[cell] -= share * on_label[i];
      }
      parts[task] = total;
      for (int64_t c = 0; copies && c < d.classes; ++c)
        std::copy_n(dx + c * kPitch, kRun, call.out(1) + at + c * extents.inner);
    });
    *call.out(0) = share * std::accumulate(parts, parts + extents.tasks(), 0.0);
  }
};

Kernel cross_entropy(const Problem& p) {
  const Extents extents(p.shape(0), 1, 2);
  const std::vector<double>& ignored = p.op.numbers("ignore_index");
  Kernel kernel{"kancil:cross_entropy", p.inputs, p.op.outputs};
  kernel.fallible = true;
  CrossEntropy loss{extents,
                    p.inputs[1].count() == extents.outer * extents.inner,
                    p.inputs[1].type() == Type::s32,
                    p.inputs.size() == 3,
                    ignored.empty() ? NAN : ignored[0],
                    static_cast<float>(p.op.number("smoothing")),
                    kernel.reserve<double>(extents.tasks())};
  // Classes that lie a large power of two apart would evict each other from the cache.
  const int64_t room = 2 * extents.classes * kPitch;
  if (loss.indexed && extents.inner % kRun == 0 && extents.classes > 4 && 4 * room <= machine().l2)
    loss.copies = kernel.reserve(p.device.threads * room);
  kernel.run = loss;
  return kernel;
}

const Family kSoftmax("softmax", 0, softmax), kSoftmaxBackward("softmax_backward", 0, softmax);
const Family kCrossEntropy("cross_entropy", 0, cross_entropy);

}  // namespace
}  // namespace kancil
