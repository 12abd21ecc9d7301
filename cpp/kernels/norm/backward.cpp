// The gradients of batch, instance and group normalization.
#include "kernels/norm/norm.h"
#include "kernels/norm/pass.h"

namespace kancil {
namespace {

// The prologue that the loops have compiled: dy, plus another, through the gradient of a clip.
// Its tensors are given by their places among the inputs.
struct SimplePrologue {
  size_t dy = 1;
  std::optional<size_t> dy2 = {}, gate = {};
  bool gated = false;
  float low = 0, high = 0;

  static std::optional<SimplePrologue> of(const Fusion& fusion, const Shape& shape) {
    const Expression& e = fusion.expression;
    if (std::ranges::any_of(fusion.operands, [&](const Layout& x) { return x.shape() != shape; }))
      return std::nullopt;
    const auto input = [&](int value) { return fusion.first_input + value - 1; };
    SimplePrologue simple;
    size_t terms = 0;
    int sum = e.value_of(e.terms.size() - 1);
    if (const Expression::Term& last = e.terms.back(); last.function == "clip" && last.gradient) {
      simple.gated = true, simple.low = last.a, simple.high = last.b;
      sum = last.right, ++terms;
      if (e.is_operand(last.left))
        simple.gate = input(last.left);
      else if (last.left != Expression::kMade)
        return std::nullopt;
    }
    if (sum == Expression::kMade) return std::nullopt;
    if (e.is_operand(sum)) {
      simple.dy = input(sum);
    } else {
      const Expression::Term& add = e.terms[sum - e.value_of(0)];
      if (add.function != "add" || !e.is_operand(add.left) || !e.is_operand(add.right))
        return std::nullopt;
      simple.dy = input(add.left), simple.dy2 = input(add.right), ++terms;
    }
    return terms == e.terms.size() ? std::optional(simple) : std::nullopt;
  }
};

// (x, dy, scale, mean, variance) to (dx, dscale, dbias). With a prologue, which makes dy, input 1
// holds the forward kernel's gains and biases, and there may be an output for what it makes.
struct Backward : NormPass {
  size_t parts;  // each sample's dscale, then each sample's dbias
  bool has_affine, keeps;
  SimplePrologue simple = {};
  std::optional<Epilogue> prologue = {}, epilogue = {};
  std::optional<size_t> addend = {};

  // A gradient that takes more than dy and x is made once. It waits in dx, unless it is wanted.
  bool waits_in_dx() const { return !keeps && (prologue || simple.dy2 || simple.gate); }

  void set_affine(const Call& call, const Unit& u) const {
    const float* mean = call.in(3) + first_statistic(u);
    set_row(call, u, simd::kMean,
            [&](int64_t c) { return mean[grid.group == 1 ? c : c / grid.group]; });
    for (int k = 0; has_affine && k < 2; ++k) {
      const float* affine = call.in(1) + (2 * u.sample + k) * grid.channels + u.channel;
      set_row(call, u, simd::kGain + k, [&](int64_t c) { return affine[c]; });
    }
  }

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
      set_row(call, u, simd::kOfGradient + k, [&](int64_t c) { return plain[k * span + c]; });
  }

  void operator()(const Call& call, const Slice* slice = nullptr) const {
    const auto input = [&](std::optional<size_t> i) { return i ? call.in(*i) : nullptr; };
    void* g = keeps ? call.out(3) : waits_in_dx() ? call.out(0) : nullptr;
    const simd::NormBackward stored{call.in(0), g, nullptr, nullptr, false, 0, 0};
    const simd::NormBackward compiled{call.in(0),         call.in(simple.dy), input(simple.dy2),
                                      input(simple.gate), simple.gated,       simple.low,
                                      simple.high};
    grid.run(
        slice, [&](const Unit& u) { set_affine(call, u); },
        [&](const Task& t) {
          if (prologue) through(*prologue, call, t, g, 0);
          loops.gradient_sums(t.piece, prologue ? stored : compiled, table(call, t),
                              prologue ? nullptr : g, call.temporary(sums) + t.sums);
        },
        [&](const Unit& u) { set_coefficients(call, u); },
        [&](const Task& t) {
          simd::NormPiece piece = t.piece;
          if (prologue) piece.next = 0;
          loops.gradient(piece, g ? stored : compiled, table(call, t), frozen, input(addend),
                         call.out(0));
          if (epilogue) (*epilogue)(call, piece.offset, piece.length, piece.planes, piece.step);
        });
    if (prologue) layout.clear_padding(call.out(0));
    if (prologue && keeps) layout.clear_padding(g);
    for (int k = 0; grid.samples > 1 && k < 2; ++k)
      sum_parts(call.out(k + 1), call.temporary(parts) + k * grid.samples * grid.channels,
                grid.samples, grid.channels);
  }
};

Kernel norm_backward(const Problem& p) {
  const Layout x = norm_layout(p);
  if (on_onednn(p) && !p.prologue) return onednn_batch_norm_backward(p, x);
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.inputs[0] = kernel.outputs[0] = x;
  Backward backward{
      {p, x, kernel}, 0, bool(p.prologue), p.prologue && p.prologue->expression.extras};
  backward.parts = kernel.reserve(2 * backward.grid.samples * backward.grid.channels);
  if (!p.prologue) {
    kernel.inputs[1] = x;
  } else if (const auto simple = SimplePrologue::of(*p.prologue, x.shape())) {
    backward.simple = *simple;
    kernel.inputs.insert(kernel.inputs.end(), p.prologue->operands.size(), x);
  } else {
    backward.prologue = Epilogue::take_prologue(p, x, kernel);
  }
  if (backward.keeps) kernel.outputs.push_back(x);
  // Writing over what was just read saves fetching the lines that would be written.
  if (backward.keeps) kernel.may_overwrite = {{0, 0}};
  for (size_t i = kernel.inputs.size(); i-- > 1;)
    if (kernel.inputs[i] == x && (i == 1 ? !p.prologue : i > 4))
      kernel.may_overwrite.emplace_back(backward.keeps ? 3 : 0, i);
  if (!backward.keeps && !backward.waits_in_dx()) kernel.may_overwrite.emplace_back(0, 0);
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(p);
  if (simple && simple->function.empty() && simple->take(kernel))
    backward.addend = simple->addend;
  else
    backward.epilogue = Epilogue::take(p, kernel);
  kernel.tasks = backward.grid.tasks();
  kernel.run = backward;
  if (!(backward.prologue && x.padded())) offer_slices(p, backward, kernel);
  return kernel;
}

const Family kNormBackward("norm_backward", 1, norm_backward);

}  // namespace
}  // namespace kancil
