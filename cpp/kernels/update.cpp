// Steps that replace stored state. Output i is the new value of input i.
#include "simd/update.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <utility>

#include "kernels/kernel.h"

namespace kancil {
namespace {

// The inputs are the parameter and its state, the gradient, and the vector of settings. The
// settings are a tensor because a recorded step must see them change.
enum Setting { kRate, kGradientScale, kDecay, kStep, kStepRest, kFirst, kSecond, kThird };

// A count is a rounded float and its remainder.
double joined(const float* count) { return double{count[0]} + count[1]; }

void split(double count, float& rounded, float& rest) {
  rounded = static_cast<float>(count);
  rest = static_cast<float>(count - rounded);
}

// With `counted`, the last state is the number of steps that have updated the parameter, and the
// last of those steps. Several updates within one step count once.
template <class Step>
Kernel optimizer(const Problem& p, const char* name, bool counted, Step step) {
  const size_t outputs = p.op.outputs.size(), states = outputs - counted;
  const Layout layout = p.inputs[0].with(Type::f32);
  Kernel kernel{name, {outputs + 1, layout}, {outputs, layout}};
  if (counted) kernel.inputs[states] = kernel.outputs[states] = p.op.outputs[states];
  kernel.inputs.push_back(p.inputs.back());
  for (size_t i = 0; i < outputs; ++i) kernel.may_overwrite.emplace_back(i, i);
  kernel.run = [=](const Call& call) {
    const float* settings = call.in(outputs + 1);
    double updates = 0;
    if (counted) {
      const double now = joined(settings + kStep);
      updates = joined(call.in(states)) + (joined(call.in(states) + 2) != now);
      float* counts = call.out(states);
      split(updates, counts[0], counts[1]);
      split(now, counts[2], counts[3]);
    }
    parallel_spans(layout.stored(), [&](int64_t at, int64_t count) {
      simd::UpdateSpan span{{},
                            {},
                            call.in(outputs) + at,
                            count,
                            settings[kGradientScale],
                            settings[kDecay],
                            settings[kRate]};
      for (size_t i = 0; i < states; ++i) {
        span.from[i] = call.in(i) + at;
        span.to[i] = call.out(i) + at;
      }
      step(simd::loops<simd::UpdateLoops>(), span, settings, updates);
    });
  };
  return kernel;
}

Kernel sgd(const Problem& p) {
  const bool nesterov = p.op.flag("nesterov");
  return optimizer(p, "kancil:sgd", false, [=](auto& loops, auto span, auto settings, double) {
    loops.sgd(span, settings[kFirst], settings[kSecond], nesterov);
  });
}

Kernel adam(const Problem& p) {
  const bool decoupled = p.op.flag("decoupled");
  const char* name = decoupled ? "kancil:adamw" : "kancil:adam";
  return optimizer(p, name, true, [=](auto& loops, auto span, auto settings, double updates) {
    if (decoupled) span.shrink = span.rate * std::exchange(span.decay, 0);
    const auto warmth = [&](Setting beta) { return 1 - std::pow(settings[beta], updates); };
    span.rate /= warmth(kFirst);
    loops.adam(span, settings[kFirst], settings[kSecond], 1 / std::sqrt(warmth(kSecond)),
               settings[kThird]);
  });
}

Kernel rmsprop(const Problem& p) {
  return optimizer(p, "kancil:rmsprop", false, [](auto& loops, auto span, auto settings, double) {
    loops.root_scaled(span, settings[kFirst], 1 - settings[kFirst], settings[kSecond]);
  });
}

Kernel adagrad(const Problem& p) {
  return optimizer(p, "kancil:adagrad", false, [](auto& loops, auto span, auto settings, double) {
    loops.root_scaled(span, 1, 1, settings[kFirst]);
  });
}

Kernel count(const Problem& p) {
  const double add = p.op.number("add"), sign = p.op.number("sign"), period = p.op.number("period");
  return {"kancil:count", p.inputs, p.op.outputs,
          [=, size = p.inputs[0].count()](const Call& call) {
            for (int64_t i = 0; i < size; ++i) {
              const double n = std::max(sign * (double{call.in(0)[i]} + call.in(1)[i]) + add, 0.0);
              split(period ? std::floor(n / period) : n, call.out(0)[i], call.out(1)[i]);
            }
          }};
}

Kernel within(const Problem& p) {
  Kernel kernel{"kancil:within", p.inputs, p.op.outputs};
  kernel.fallible = true;
  kernel.run = [setting = p.op.text("setting"), limit = p.op.number("limit")](const Call& call) {
    const float value = *call.out(0) = *call.in(0);
    if (!(value >= 0 && value <= limit && std::isfinite(value)))
      fail(setting, " must be finite and within [0, ", std::setprecision(9), limit,
           "], but its schedule gives ", value);
  };
  return kernel;
}

// Blends (running mean, running variance) with a batch's (mean, biased variance).
Kernel running_statistics(const Problem& p) {
  const double momentum = p.op.number("momentum"), samples = p.op.number("samples");
  return {"kancil:blend", p.inputs, p.op.outputs,
          [=, count = p.inputs[0].count()](const Call& call) {
            for (size_t k : {0, 1}) {
              const double share = k ? momentum * samples / (samples - 1) : momentum;
              for (int64_t i = 0; i < count; ++i)
                call.out(k)[i] = (1 - momentum) * call.in(k)[i] + share * call.in(k + 2)[i];
            }
          }};
}

const Family kSgd("sgd", 1, sgd), kAdam("adam", 1, adam);
const Family kRmsProp("rmsprop", 1, rmsprop), kAdaGrad("adagrad", 1, adagrad);
const Family kCount("count", 0, count), kWithin("within", 0, within);
const Family kRunningStatistics("running_statistics", 0, running_statistics);

}  // namespace
}  // namespace kancil
