// Steps that replace stored state. Output i is the new value of input i.
#include "simd/update.h"

#include <cmath>
#include <utility>

#include "kernels/kernel.h"

namespace kancil {
namespace {

// The inputs are the parameter and its state, the gradient, and the vector of settings. The
// settings are a tensor because a recorded step must see them change.
enum Setting { kRate, kGradientScale, kDecay, kStep, kFirst, kSecond, kThird };

template <class Step>
Kernel optimizer(const Problem& p, const char* name, Step step) {
  const size_t states = p.op.outputs.size();
  const Layout layout = p.inputs[0].with(Type::f32);
  Kernel kernel{name, {states + 1, layout}, {states, layout}};
  kernel.inputs.push_back(p.inputs.back());
  for (size_t i = 0; i < states; ++i) kernel.may_overwrite.emplace_back(i, i);
  kernel.run = [=](const Call& call) {
    const float* settings = call.in(states + 1);
    parallel_spans(layout.stored(), [&](int64_t at, int64_t count) {
      simd::UpdateSpan span{{},
                            {},
                            call.in(states) + at,
                            count,
                            settings[kGradientScale],
                            settings[kDecay],
                            settings[kRate]};
      for (size_t i = 0; i < states; ++i) {
        span.from[i] = call.in(i) + at;
        span.to[i] = call.out(i) + at;
      }
      step(simd::loops<simd::UpdateLoops>(), span, settings);
    });
  };
  return kernel;
}

Kernel sgd(const Problem& p) {
  const bool nesterov = p.op.flag("nesterov");
  return optimizer(p, "kancil:sgd", [=](auto& loops, simd::UpdateSpan span, const float* settings) {
    loops.sgd(span, settings[kFirst], settings[kSecond], nesterov);
  });
}

Kernel adam(const Problem& p) {
  const bool decoupled = p.op.flag("decoupled");
  const char* name = decoupled ? "kancil:adamw" : "kancil:adam";
  return optimizer(p, name, [=](auto& loops, simd::UpdateSpan span, const float* settings) {
    if (decoupled) span.shrink = span.rate * std::exchange(span.decay, 0);
    const auto warmth = [&](Setting beta) {
      return 1 - std::pow(settings[beta], settings[kStep] + 1.0);
    };
    span.rate /= warmth(kFirst);
    loops.adam(span, settings[kFirst], settings[kSecond], 1 / std::sqrt(warmth(kSecond)),
               settings[kThird]);
  });
}

Kernel rmsprop(const Problem& p) {
  return optimizer(p, "kancil:rmsprop", [](auto& loops, auto span, const float* settings) {
    loops.root_scaled(span, settings[kFirst], 1 - settings[kFirst], settings[kSecond]);
  });
}

Kernel adagrad(const Problem& p) {
  return optimizer(p, "kancil:adagrad", [](auto& loops, auto span, const float* settings) {
    loops.root_scaled(span, 1, 1, settings[kFirst]);
  });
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
const Family kRunningStatistics("running_statistics", 0, running_statistics);

}  // namespace
}  // namespace kancil
