// Sums over any axes, in any layout. The result keeps the summed axes, with length 1.
#include <cmath>
#include <numeric>

#include "kernels/kernel.h"
#include "simd/elementwise.h"

namespace kancil {
namespace {

// Sums (outer, rows, inner) to (outer, ceil(rows / chunk), inner). Short chunks, summed again by
// the next stage, bound the rounding error and give an order that threads do not change.
struct Stage {
  int64_t outer, rows, inner, chunk;
  size_t scratch;
  int64_t parts() const { return ceil_div(rows, chunk); }

  void run(simd::SumRows whole) const {
    const auto sum = simd::loops<simd::ElementwiseLoops>().sum;
    const int64_t width = std::min<int64_t>(inner, 1024), across = ceil_div(inner, width);
    parallel_for(outer * parts() * across, std::min(chunk, rows) * width, [&](int64_t task, int) {
      const int64_t column = task % across * width, part = task / across;
      const int64_t row = part % parts() * chunk, start = (part / parts() * rows + row) * inner;
      sum({advance(whole.x, start + column, whole.half), whole.out + part * inner + column,
           std::min(chunk, rows - row), inner, std::min(width, inner - column), whole.scale,
           whole.half, whole.term});
    });
  }
};

Kernel sum(const Problem& p) {
  const bool everything = product(p.result()) == 1;
  const Layout x = everything ? p.inputs[0] : unpacked(p.inputs[0]);
  Shape extents = {x.stored()};
  std::vector<bool> summed = {true};
  Format format = Format::plain;
  if (!everything) {
    format = *x.format();
    extents = {1};
    summed = {false};
    for (const Axis& axis : physical_axes(x.shape(), format)) {
      const bool gone = p.result()[axis.logical] != x.shape()[axis.logical];
      if (axis.extent == 1) continue;
      if (gone != summed.back()) {
        extents.push_back(1);
        summed.push_back(gone);
      }
      extents.back() *= axis.extent;
    }
    if (format != Format::plain && p.result()[1] != x.shape()[1]) format = Format::plain;
  }

  Kernel kernel{"kancil:sum", {x}, {Layout(p.result(), Type::f32, format)}};
  std::vector<Stage> stages;
  for (size_t i = extents.size(); i-- > 0;)
    while (summed[i] && extents[i] > 1) {
      const int64_t inner = product(extents, i + 1);
      stages.push_back({product(extents, 0, i), extents[i], inner,
                        inner == 1    ? 256 * simd::lanes_of(simd::isa())
                        : inner <= 32 ? 512
                                      : 32,
                        0});
      extents[i] = stages.back().parts();
    }
  if (stages.empty()) stages.push_back({1, 1, x.stored(), 1, 0});
  for (Stage& stage : stages)
    if (&stage != &stages.back())
      stage.scratch = kernel.reserve(stage.outer * stage.parts() * stage.inner);

  const float scale = p.op.number("scale");
  const std::string& name = p.op.text("term");
  const auto term = name == "square" ? simd::Term::square
                    : name == "abs"  ? simd::Term::abs
                                     : simd::Term::identity;
  kernel.run = [stages, scale, half = x.half(), term](const Call& call) {
    const void* from = call.in(0);
    for (const Stage& stage : stages) {
      const bool first = &stage == &stages.front(), last = &stage == &stages.back();
      float* to = last ? call.out(0) : call.temporary(stage.scratch);
      stage.run({from, to, 0, 0, 0, last ? scale : 1, first && half,
                 first ? term : simd::Term::identity});
      from = to;
    }
  };
  return kernel;
}

// The root of a sum of squares over all axes. The squares of an exploding gradient can overflow
// where their root would not, so then it sums again in double.
Kernel length(const Problem& p) {
  Problem widened = p;
  widened.inputs[0] = p.inputs[0].with(Type::f32);
  Kernel kernel = sum(widened);
  kernel.run = [squares = kernel.run, count = kernel.inputs[0].stored()](const Call& call) {
    squares(call);
    double total = *call.out(0);
    if (std::isinf(total))
      total = std::accumulate(call.in(0), call.in(0) + count, 0.0,
                              [](double sum, double x) { return sum + x * x; });
    *call.out(0) = std::sqrt(total);
  };
  return kernel;
}

const Family kSum("sum", 1, sum), kLength("length", 1, length);

}  // namespace
}  // namespace kancil
