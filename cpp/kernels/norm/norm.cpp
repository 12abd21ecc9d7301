// Batch, instance and group normalization, optionally fused with a residual sum and a clip, or with
// any expression.
// The passes over the data sum in float32 over short pieces; the pieces combine in double.
#include "kernels/norm/norm.h"

#include <cmath>

#include "kernels/chain.h"
#include "kernels/expression.h"
#include "kernels/norm/grid.h"

namespace kancil {
namespace {

using Unit = NormGrid::Unit;
using Task = NormGrid::Task;

const simd::NormLoops& loops() { return simd::loops<simd::NormLoops>(); }

// What the two directions share: the grid, and scratch memory for its sums and coefficients.
struct Pass {
  Pass(const Problem& p, const Layout& x, Kernel& kernel)
      : grid(x, p.op.number("groups"), p.device.threads),
        eps(p.op.number("eps")),
        frozen(p.op.flag("frozen")),
        span(grid.blocks * grid.view.lanes),
        sums(kernel.reserve(grid.sums_size())),
        tables(kernel.reserve(grid.tables_size())),
        totals(kernel.reserve<double>(grid.slots * 3 * span)) {}

  // Three cleared rows of `span` totals, one entry for each of the unit's channels.
  double* clear_totals(const Call& call, const Unit& u) const {
    double* own = call.temporary<double>(totals) + u.slot * 3 * span;
    std::fill_n(own, 3 * span, 0.0);
    return own;
  }

  // Calls add(first channel, sums, samples per channel, whether it is the first) for each run of
  // the lanes in the pieces' sums.
  template <class Add>
  void each_sum(const Call& call, const Unit& u, Add add) const {
    const int64_t lanes = grid.view.lanes;
    for (int64_t block = 0; block < u.blocks; ++block)
      for (int64_t index = 0; index < grid.pieces; ++index) {
        const Task task = grid.task(u, block, index);
        float* row = call.temporary(sums) + task.sums;
        add(block * lanes, row, task.piece.planes * task.piece.length / lanes, index == 0);
      }
  }

  // Adds a row's repeats of the channels onto their first columns.
  void fold(float* row) const {
    for (int64_t i = grid.view.lanes; i < grid.width; i += grid.view.lanes)
      for (int64_t lane = 0; lane < grid.view.lanes; ++lane) row[lane] += row[i + lane];
  }

  // Sets one row of the unit's coefficients from value(channel within the unit).
  template <class Value>
  void set_row(const Call& call, const Unit& u, int index, Value value) const {
    const int64_t lanes = grid.view.lanes, width = grid.width;
    for (int64_t block = 0; block < u.blocks; ++block) {
      float* row = call.temporary(tables) + ((u.slot * grid.blocks + block) * 4 + index) * width;
      const int64_t real = std::min(lanes, u.channels - block * lanes);
      for (int64_t lane = 0; lane < real; ++lane) row[lane] = value(block * lanes + lane);
      std::fill(row + real, row + lanes, 0.f);
      for (int64_t i = lanes; i < width; ++i) row[i] = row[i - lanes];
    }
  }

  // Applies the coefficients to a piece of x, a tile at a time, and stores the expression of that.
  void through_expression(const Call& call, const Task& t, void* output) const {
    constexpr int64_t kTile = Expression::kTile;
    alignas(64) float normalized[kTile];
    const simd::NormPiece& whole = t.piece;
    for (int64_t plane = 0; plane < whole.planes; ++plane)
      for (int64_t done = 0, count; done < whole.length; done += count) {
        const int64_t at = whole.offset + plane * whole.step + done, column = done % whole.width;
        count = std::min({whole.length - done, kTile,
                          std::max(kTile / whole.width, int64_t{1}) * whole.width - column});
        loops().apply(
            {0, 1, 0, count, whole.width, whole.lanes, false, whole.next},
            {call.in(0) + at, nullptr, normalized, nullptr, -INFINITY, INFINITY, 0, 0, false},
            call.temporary(tables) + t.table + column);
        fused->apply(call, normalized, at, count, output);
      }
  }

  // Where the statistics of the unit's first channel are.
  int64_t first_statistic(const Unit& u) const {
    return (u.sample * grid.channels + u.channel) / grid.group;
  }

  NormGrid grid;
  double eps;
  bool frozen;
  int64_t span;
  size_t sums, tables, totals;
  std::optional<Fused> fused = {};
};

// (x, scale, bias, [mean, variance if frozen], [residual]) to (y, [mean, variance], [mask]).
// With an expression, its operands take the residual's place, and the gains and biases the mask's.
struct Forward : Pass {
  Layout layout;
  float low, high, gate_low, gate_high;
  bool adds, masks, applies, keeps_affine;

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
    const float *scale = call.in(1) + u.channel, *bias = call.in(2) + u.channel;
    for (int64_t c = 0; c < u.channels; ++c) gain[c] = scale[c] / std::sqrt(gain[c] + eps);
    set_row(call, u, 0, [&](int64_t c) { return mean[c]; });
    set_row(call, u, 1, [&](int64_t c) { return gain[c]; });
    // The bias makes up for rounding the mean to float32.
    const auto shift = [&](int64_t c) { return bias[c] - (mean[c] - float(mean[c])) * gain[c]; };
    set_row(call, u, 2, shift);
    if (!keeps_affine) return;
    float* affine = call.out(frozen ? 1 : 3) + 2 * u.sample * grid.channels + u.channel;
    for (int64_t c = 0; c < u.channels; ++c)
      affine[c] = gain[c], affine[grid.channels + c] = shift(c);
  }

  void operator()(const Call& call, const Slice* slice = nullptr) const {
    const void* residual = adds ? call.in(frozen ? 5 : 3) : nullptr;
    uint16_t* mask = masks ? call.out<uint16_t>(frozen ? 1 : 3) : nullptr;
    const bool streams = grid.streams && !(slice && slice->reread);
    grid.run(
        slice, [](const Unit&) {},
        [&](const Task& t) {
          if (!frozen) loops().moments(t.piece, call.in(0), call.temporary(sums) + t.sums);
        },
        [&](const Unit& u) { set_coefficients(call, u); },
        [&](const Task& t) {
          if (!applies) return;
          if (fused) return through_expression(call, t, call.out(0));
          loops().apply(t.piece,
                        {call.in(0), residual, call.out(0), mask ? mask + t.word : nullptr, low,
                         high, gate_low, gate_high, streams},
                        call.temporary(tables) + t.table);
        });
    if (applies && (fused || low > 0 || high < 0)) layout.clear_padding(call.out(0));
  }
};

// (x, dy, scale, mean, variance, [mask], [dy2], [addend]) to (dx, dscale, dbias, [g]).
// With an expression, the gains and biases take dy's place, and its operands the mask's.
struct Backward : Pass {
  Layout layout;
  bool masks, adds, keeps, accumulates;
  size_t last_input;
  size_t parts;  // each sample's dscale, then each sample's dbias

  void set_coefficients(const Call& call, const Unit& u) const {
    double *plain = clear_totals(call, u), *weighted = plain + span, *drift = weighted + span;
    const int64_t width = grid.width, lanes = grid.view.lanes, group = grid.group;
    each_sum(call, u, [&](int64_t first, float* row, double, bool) {
      for (int k = 0; k < 3; ++k) {
        fold(row + k * width);
        for (int64_t i = 0; i < lanes; ++i) plain[k * span + first + i] += row[k * width + i];
      }
    });
    const bool whole = grid.samples == 1;
    const int64_t at = u.sample * grid.channels + u.channel;
    float* dscale = (whole ? call.out(1) : call.temporary(parts)) + at;
    float* dbias =
        (whole ? call.out(2) : call.temporary(parts) + grid.samples * grid.channels) + at;
    const float* scale = call.in(2) + u.channel;
    const double share = 1.0 / grid.group_count();
    for (int64_t first = 0, index = first_statistic(u); first < u.channels;
         first += group, ++index) {
      const double gain = 1 / std::sqrt(call.in(4)[index] + eps);
      // `error` is what rounding the saved mean to float32 lost.
      double error = 0, level = 0, slope = 0;
      for (int64_t c = first; !frozen && c < first + group; ++c) error += drift[c] * share;
      for (int64_t c = first; c < first + group; ++c) {
        const double along = gain * (weighted[c] - error * plain[c]);
        dscale[c] = along;
        dbias[c] = plain[c];
        level += scale[c] * plain[c] * share;
        slope += scale[c] * along * share;
      }
      for (int64_t c = first; c < first + group; ++c) {
        plain[c] = scale[c] * gain;
        weighted[c] = -gain * gain * slope;
        drift[c] = gain * (gain * slope * error - level);
      }
    }
    for (int k = 0; k < 3; ++k)
      set_row(call, u, k + 1, [&](int64_t c) { return plain[k * span + c]; });
  }

  void operator()(const Call& call, const Slice* slice = nullptr) const {
    // A sum of two gradients is made once, and waits in dx if nobody else wants it.
    void* g = keeps ? call.out(3) : adds || fused ? call.out(0) : nullptr;
    const auto mask = [&](const Task& t) {
      return masks ? call.in<uint16_t>(5) + t.word : nullptr;
    };
    grid.run(
        slice,
        [&](const Unit& u) {
          const float* mean = call.in(3) + first_statistic(u);
          set_row(call, u, 0,
                  [&](int64_t c) { return mean[grid.group == 1 ? c : c / grid.group]; });
          for (int k = 0; fused && k < 2; ++k) {
            const float* affine = call.in(1) + (2 * u.sample + k) * grid.channels + u.channel;
            set_row(call, u, k + 1, [&](int64_t c) { return affine[c]; });
          }
        },
        [&](const Task& t) {
          if (fused) through_expression(call, t, g);
          loops().gradient_sums(
              t.piece,
              {call.in(0), fused ? g : call.in(1), adds ? call.in(5 + masks) : nullptr, mask(t),
               fused ? nullptr : g, nullptr},
              call.temporary(tables) + t.table, call.temporary(sums) + t.sums);
        },
        [&](const Unit& u) { set_coefficients(call, u); },
        [&](const Task& t) {
          loops().gradient(
              t.piece,
              {frozen ? nullptr : call.in(0), g ? g : call.in(1), nullptr, g ? nullptr : mask(t),
               nullptr, call.out(0), accumulates ? call.in(last_input) : nullptr},
              call.temporary(tables) + t.table);
        });
    if (fused) layout.clear_padding(call.out(0));
    for (int k = 0; grid.samples > 1 && k < 2; ++k)
      sum_parts(call.out(k + 1), call.temporary(parts) + k * grid.samples * grid.channels,
                grid.samples, grid.channels);
  }
};

bool on_onednn(const Problem& p) {
  return p.op.number("groups") == 0 && (p.device.onednn_only || p.op.flag("onednn")) &&
         p.inputs[0].bytes() <= INT32_MAX;
}

Layout data_layout(const Problem& p, bool fused) {
  const Layout x = fused ? p.inputs[0].with(Type::f32) : p.inputs[0];
  return x.shape().size() == 2 ? Layout(x.shape(), x.type()) : unpacked(x);
}

Layout mask_layout(const NormGrid& grid) {
  return Layout({ceil_div(grid.mask_words(), 2)}, Type::s32);
}

// Under batch statistics, each unit is a block of channels.
template <class Pass>
void offer_slices(const Problem& p, const Pass& pass, Kernel& kernel) {
  if (p.op.number("groups") > 0 || (pass.fused && pass.layout.padded())) return;
  kernel.slices = slices_of(kernel.inputs[0], p.device.threads);
  kernel.run_slice = [pass](const Call& call, Slice slice) { pass(call, &slice); };
}

Kernel norm(const Problem& p) {
  const bool fused = !p.op.text("epilogue").empty();
  const Layout x = data_layout(p, fused);
  const bool frozen = p.op.flag("frozen"), library = on_onednn(p);
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.inputs[0] = kernel.outputs[0] = x;
  const Kernel apply = library ? onednn_batch_norm(p, x) : Kernel();
  kernel.scratch = apply.scratch;
  Forward forward{{p, x, kernel},
                  x,
                  float(p.op.number("low")),
                  float(p.op.number("high")),
                  float(p.op.numbers("gate")[0]),
                  float(p.op.numbers("gate")[1]),
                  p.op.flag("adds"),
                  p.op.flag("masks"),
                  !library,
                  p.op.flag("keeps_affine")};
  if (fused) forward.fused.emplace(p, "epilogue", frozen ? 5 : 3, p.inputs.size(), x, kernel);
  if (forward.adds) kernel.inputs.back() = x;
  if (forward.masks) kernel.outputs.back() = mask_layout(forward.grid);
  kernel.may_overwrite = {{0, 0}};
  kernel.tasks = forward.grid.tasks();
  kernel.run = forward;
  if (!library && forward.low <= 0 && forward.high >= 0) offer_slices(p, forward, kernel);
  if (!library) return kernel;
  // oneDNN's own mean is a plain float32 sum, so it normalizes with our statistics.
  kernel.implementation = apply.implementation;
  kernel.run = [=](const Call& call) {
    if (frozen) return apply.run(call);
    forward(call);
    void* inputs[] = {call.inputs[0], call.inputs[1], call.inputs[2], call.outputs[1],
                      call.outputs[2]};
    apply.run({inputs, call.outputs, call.scratch, call.stream});
  };
  return kernel;
}

Kernel norm_backward(const Problem& p) {
  const bool fused = !p.op.text("prologue").empty(), accumulates = p.op.flag("accumulates");
  const Layout x = data_layout(p, fused);
  if (on_onednn(p) && accumulates) fail<Unsupported>("norm: oneDNN cannot add to the gradient");
  if (on_onednn(p)) return onednn_batch_norm_backward(p, x);
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.inputs[0] = kernel.outputs[0] = x;
  Backward backward{{p, x, kernel},
                    x,
                    p.op.flag("masks"),
                    p.op.flag("adds"),
                    p.op.flag("keeps_gradient"),
                    accumulates,
                    p.inputs.size() - 1,
                    0};
  backward.parts = kernel.reserve(2 * backward.grid.samples * backward.grid.channels);
  std::fill(kernel.inputs.begin() + 5 + backward.masks, kernel.inputs.end(), x);
  if (backward.keeps) kernel.outputs.back() = x;
  // Writing over what was just read saves fetching the lines that would be written.
  if (fused) {
    const size_t end = p.inputs.size() - accumulates;
    backward.fused.emplace(p, "prologue", 5, end, x, kernel);
    for (size_t i = 5; i < end; ++i)
      if (kernel.inputs[i] == x) kernel.may_overwrite.emplace_back(0, i);
  } else {
    kernel.inputs[1] = x;
    kernel.may_overwrite = {{0, 1}};
    if (!backward.adds) kernel.may_overwrite.emplace_back(0, 0);
    if (backward.keeps) kernel.may_overwrite = {{0, 0}, {3, 1}};
  }
  kernel.tasks = backward.grid.tasks();
  kernel.run = backward;
  offer_slices(p, backward, kernel);
  return kernel;
}

const Family kNorm("norm", 1, norm), kNormBackward("norm_backward", 1, norm_backward);

}  // namespace
}  // namespace kancil
