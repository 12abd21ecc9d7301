// Batch, instance and group normalization.
#include "kernels/norm/norm.h"
#include "kernels/norm/pass.h"

namespace kancil {
namespace {

// (x, scale, bias, [mean, variance if frozen]) to (y, [mean, variance], [gains and biases]).
struct Forward : NormPass {
  bool applies, keeps_affine;
  SimpleEpilogue simple = {};
  std::optional<Epilogue> epilogue = {};

  // Leaves each channel's mean and variance in the first two rows of totals.
  void measure(const Call& call, const Unit& u, double* mean) const {
    double *linear = mean + 2 * span, *variance = mean + span;
    const int64_t width = grid.width, lanes = grid.view.lanes, group = grid.group;
    each_sum(call, u, [&](int64_t first, float* row, double count, bool opening) {
      fold(row + width);
      fold(row + 2 * width);
      if (opening) std::copy_n(row, lanes, mean + first);
      for (int64_t lane = 0, c = first; lane < lanes; ++lane, ++c) {
        const double gap = row[lane] - mean[c], sum = row[width + lane];
        linear[c] += sum + count * gap;
        variance[c] += row[2 * width + lane] + gap * (2 * sum + count * gap);
      }
    });
    const double share = 1.0 / grid.group_count(), count = grid.group_count() / group;
    for (int64_t first = 0, index = first_statistic(u); first < u.channels;
         first += group, ++index) {
      double sum = 0, squares = 0;
      for (int64_t c = first; c < first + group; ++c) {
        const double gap = mean[c] - mean[first];
        sum += linear[c] + count * gap;
        squares += variance[c] + gap * (2 * linear[c] + count * gap);
      }
      const double centre = mean[first] + sum * share;
      const double spread = std::abs((squares - sum * sum * share) * share);
      for (int64_t c = first; c < first + group; ++c) mean[c] = centre, variance[c] = spread;
      call.out(1)[index] = centre;
      call.out(2)[index] = spread;
    }
  }

  void set_coefficients(const Call& call, const Unit& u) const {
    double *mean = clear_totals(call, u), *gain = mean + span;
    if (frozen) {
      std::copy_n(call.in(3) + u.channel, u.channels, mean);
      std::copy_n(call.in(4) + u.channel, u.channels, gain);
    } else {
      measure(call, u, mean);
    }
    if (!applies) return;
    const float *scale = call.in(1) + u.channel, *bias = call.in(2) + u.channel;
    for (int64_t c = 0; c < u.channels; ++c) gain[c] = scale[c] / std::sqrt(gain[c] + eps);
    set_row(call, u, simd::kMean, [&](int64_t c) { return mean[c]; });
    set_row(call, u, simd::kGain, [&](int64_t c) { return gain[c]; });
    // The bias makes up for rounding the mean to float32.
    const auto shift = [&](int64_t c) { return bias[c] - (mean[c] - float(mean[c])) * gain[c]; };
    set_row(call, u, simd::kBias, shift);
    if (!keeps_affine) return;
    float* affine = call.out(frozen ? 1 : 3) + 2 * u.sample * grid.channels + u.channel;
    for (int64_t c = 0; c < u.channels; ++c)
      affine[c] = gain[c], affine[grid.channels + c] = shift(c);
  }

  // Whether the padding channels stay at zero.
  bool keeps_zero() const { return simple.low() <= 0 && simple.high() >= 0; }

  void operator()(const Call& call, const Slice* slice = nullptr) const {
    const simd::NormForward compiled{
        call.in(0),    simple.addend ? call.in(*simple.addend) : nullptr, call.out(0), simple.low(),
        simple.high(), grid.streams && !(slice && slice->reread)};
    grid.run(
        slice, [](const Unit&) {},
        [&](const Task& t) {
          if (!frozen) loops.moments(t.piece, call.in(0), call.temporary(sums) + t.sums);
        },
        [&](const Unit& u) { set_coefficients(call, u); },
        [&](const Task& t) {
          if (epilogue) return through(*epilogue, call, t, call.out(0), frozen ? 0 : t.piece.next);
          if (applies) loops.apply(t.piece, compiled, table(call, t));
        });
    if (!keeps_zero()) layout.clear_padding(call.out(0));
  }
};

// oneDNN's own mean is a plain float32 sum, so it normalizes with our statistics.
Kernel through_onednn(const Problem& p, const Layout& x, Kernel kernel) {
  const Kernel apply = onednn_batch_norm(p, x);
  kernel.implementation = apply.implementation;
  kernel.scratch = apply.scratch;
  const Forward measure{{p, x, kernel}, false, false};
  kernel.tasks = measure.grid.tasks();
  kernel.run = [=](const Call& call) {
    if (measure.frozen) return apply.run(call);
    measure(call);
    void* inputs[] = {call.inputs[0], call.inputs[1], call.inputs[2], call.outputs[1],
                      call.outputs[2]};
    apply.run({inputs, call.outputs, call.scratch, call.stream});
  };
  return kernel;
}

Kernel norm(const Problem& p) {
  const Layout x = norm_layout(p);
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.inputs[0] = kernel.outputs[0] = x;
  kernel.may_overwrite = {{0, 0}};
  if (on_onednn(p)) return through_onednn(p, x, kernel);
  Forward forward{{p, x, kernel}, true, p.op.flag("keeps_affine")};
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(p);
  if (simple && simple->only_clips() && simple->take(kernel))
    forward.simple = *simple;
  else
    forward.epilogue = Epilogue::take(p, kernel);
  kernel.tasks = forward.grid.tasks();
  kernel.run = forward;
  if (forward.keeps_zero()) offer_slices(p, forward, kernel);
  return kernel;
}

// x to (mean, variance).
Kernel moments(const Problem& p) {
  Kernel kernel{"kancil:norm", {norm_layout(p)}, p.op.outputs};
  const Forward measure{{p, kernel.inputs[0], kernel}, false, false};
  kernel.tasks = measure.grid.tasks();
  kernel.run = [=](const Call& call) {
    void* outputs[] = {nullptr, call.outputs[0], call.outputs[1]};
    measure({call.inputs, outputs, call.scratch, call.stream});
  };
  return kernel;
}

const Family kMoments("moments", 1, moments);
const Family kNorm("norm", 1, norm);

}  // namespace
}  // namespace kancil
