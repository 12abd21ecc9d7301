// Depthwise convolution with any kernel, stride and dilation. A task takes one vector of channels
// through some parts, which are the bands of each sample in turn.
#include "kernels/chain.h"
#include "kernels/conv/stencil.h"

namespace kancil {
namespace {

constexpr int64_t kLongestSum = 8192;  // positions whose products go into one running sum

const simd::DepthwiseLoops& loops() { return simd::loops<simd::DepthwiseLoops>(); }

struct Job {
  std::shared_ptr<const StencilPlan> plan;
  int64_t vectors, filter;   // the floats in one vector's weights
  int64_t parts, positions;  // the second in each of the first
  bool half;

  explicit Job(const Conv& c)
      : plan(std::make_shared<const StencilPlan>(c)),
        vectors(ceil_div(c.groups, machine().lanes)),
        filter(product(c.window.kernel) * machine().lanes),
        parts(c.batch * plan->band_count()),
        positions(plan->target.view.positions / plan->band_count()),
        half(c.half()) {}

  // Into how many to deal the parts. More must shorten the busiest thread's work by a twentieth.
  int64_t shares(int64_t threads) const {
    const auto time = [&](int64_t n) {
      return ceil_div(n * vectors, threads) * ceil_div(parts, n);
    };
    int64_t best = std::min(parts, round_up(ceil_div(64, vectors), 2));
    for (int64_t n = best + 1; n <= std::min(parts, 32 * threads / vectors); ++n)
      if (20 * time(n) < 19 * time(best)) best = n;
    return best;
  }
};

// The output, or the input's gradient.
void plan_convolution(const Conv& c, const Job& job, Kernel& kernel) {
  const int64_t lanes = machine().lanes;
  // In channels-last memory, a vector's values are too far apart to interpret an epilogue on.
  const bool blocked = job.plan->target.view.lanes == lanes;
  const Finish finish(c, kernel, blocked);
  const auto convolve = [=, biased = c.biased, channels = c.groups](
                            const Call& call, int64_t vector, int64_t first, int64_t end) {
    float bias[16] = {};
    if (const int64_t channel = vector * lanes; biased)
      std::copy_n(call.in(2) + channel, std::min(lanes, channels - channel), bias);
    const void* addend = finish.addend(call);
    job.plan->each_part(
        call.in(0), vector * lanes, first, end, [&](const simd::StencilPart& part, int64_t at) {
          loops().convolve(
              job.plan->stencil, part, call.in(1) + vector * job.filter,
              {bias, addend ? advance(addend, at, job.half) : nullptr, finish.low, finish.high},
              advance(call.out(0), at, job.half));
          if (finish.interpreted)
            (*finish.interpreted)(call, at + part.row->target, part.end->target - part.row->target);
        });
  };
  // Tasks go in the order of memory.
  const int64_t run = blocked ? job.plan->band_count() : 1;
  kernel.run = [=, result = kernel.outputs[0]](const Call& call) {
    parallel_for(job.parts * job.vectors, job.positions * job.filter / 2, [&](int64_t task, int) {
      const int64_t part = task / run / job.vectors * run + task % run;
      convolve(call, task / run % job.vectors, part, part + 1);
    });
    result.clear_padding(call.out(0));
  };
  kernel.run_slice = [=](const Call& call, Slice slice) {
    convolve(call, slice.index, 0, job.parts);
  };
}

// The epilogue, if it is only the gradient of a clip.
std::optional<Expression::Term> lone_gate(const Problem& p) {
  if (!p.epilogue || p.epilogue->operands.size() != 1) return std::nullopt;
  const Expression& e = p.epilogue->expression;
  const Expression::Term& term = e.terms[0];
  const bool gates = e.terms.size() == 1 && term.function == "clip" && term.gradient &&
                     term.right == Expression::kMade && e.is_operand(term.left);
  return gates && p.epilogue->operands[0].shape() == p.result() ? std::optional(term)
                                                                : std::nullopt;
}

// The weights' gradient, and if `both` the input's too.
void plan_correlation(const Conv& c, const Job& job, bool both, Kernel& kernel) {
  const int64_t lanes = machine().lanes;
  const int64_t pitch = round_up(job.filter, 32), together = ceil_div(kLongestSum, job.positions);
  kernel.reserve(c.device.threads * pitch);
  const bool blocked = job.plan->target.view.lanes == lanes;
  const auto gate = both && !job.half ? lone_gate(c.problem) : std::nullopt;
  if (gate) {
    kernel.may_overwrite.emplace_back(0, kernel.inputs.size());
    kernel.inputs.push_back(kernel.outputs[0]);
    kernel.epilogue = Kernel::Form::compiled;
  }
  const std::optional<Epilogue> epilogue =
      both && blocked && !gate ? Epilogue::take(c.problem, kernel) : std::nullopt;
  const auto finish = [=](const Call& call, int64_t at) -> simd::StencilFinish {
    if (!gate) return {nullptr, nullptr, -INFINITY, INFINITY};
    return {nullptr, nullptr, gate->a, gate->b, call.in(3) + at};
  };
  const auto correlate = [=](const Call& call, int64_t vector, int64_t first, int64_t end,
                             int thread, float* total) {
    float* sums = call.temporary(0) + thread * pitch;
    std::fill_n(total, job.filter, 0.f);
    for (; first < end; first += together) {
      std::fill_n(sums, job.filter, 0.f);
      job.plan->each_part(
          call.in(0), vector * lanes, first, std::min(first + together, end),
          [&](const simd::StencilPart& part, int64_t at) {
            loops().correlate(job.plan->stencil, part, sums,
                              advance(call.in(1 + both), at, job.half));
            if (both)
              loops().convolve(job.plan->stencil, part, call.in(1) + vector * job.filter,
                               finish(call, at), advance(call.out(0), at, job.half));
            if (epilogue)
              (*epilogue)(call, at + part.row->target, part.end->target - part.row->target);
          });
      for (int64_t i = 0; i < job.filter; ++i) total[i] += sums[i];
    }
  };
  // Each share of the parts sums into its own copy of the gradient.
  const int64_t shares = job.shares(c.device.threads);
  const size_t copies = kernel.reserve(shares * job.vectors * job.filter);
  kernel.run_slice = [=](const Call& call, Slice slice) {
    correlate(call, slice.index, 0, job.parts, slice.thread,
              call.out(both) + slice.index * job.filter);
  };
  kernel.run = [=, dx = kernel.outputs[0]](const Call& call) {
    parallel_for(shares * job.vectors, job.positions * job.filter / 2 * job.parts / shares,
                 [&](int64_t task, int thread) {
                   const int64_t share = task / job.vectors;
                   correlate(call, task % job.vectors, job.parts * share / shares,
                             job.parts * (share + 1) / shares, thread,
                             call.temporary(copies) + task * job.filter);
                 });
    sum_parts(call.out(both), call.temporary(copies), shares, job.vectors * job.filter);
    if (both) dx.clear_padding(call.out(0));
  };
}

Kernel make(const Conv& c, bool both) {
  const Layout x = c.stored(c.x, c.x_format), y = c.stored(c.y, c.y_format);
  const Layout w = packed_weights(c, c.window.rank());
  Kernel kernel = c.kernel("kancil:depthwise", x, w, y);
  const int threads = c.device.threads;
  if (both || !c.problem.epilogue)
    kernel.slices = std::min(slices_of(x, threads), slices_of(y, threads));
  if (both) {
    kernel.inputs.push_back(x);
    kernel.outputs.push_back(w);
    kernel.flops *= 2;
    kernel.may_overwrite = {{0, 2}};
  }
  if (both || c.direction == Direction::weights)
    plan_correlation(c, Job(c), both, kernel);
  else
    plan_convolution(c, Job(c), kernel);
  return kernel;
}

}  // namespace

std::optional<Offer> depthwise_conv(const Conv& c) {
  if (!c.depthwise() || !StencilPlan::fits(c.window)) return std::nullopt;
  const Format result = c.direction == Direction::data ? c.x_format : c.y_format;
  const bool left_out =
      c.own_form() == Kernel::Form::interpreted && result == Format::channels_last;
  return Offer{depthwise_cost(c, 1.1), c.stored(c.x, c.x_format), c.stored(c.y, c.y_format),
               left_out ? Kernel::Form::left_out : c.own_form(), [&c] { return make(c, false); }};
}

// One pass over dy serves both gradients, and dx lands on the x that was just read.
Kernel depthwise_gradients(const Conv& c) { return make(c, true); }

}  // namespace kancil
