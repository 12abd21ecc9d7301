// Sums over any axes, in any layout. The result keeps the summed axes, with length 1.
#include "kernels/reduce.h"

#include <cmath>
#include <numeric>

namespace kancil {
namespace {

Kernel sum(const Problem& p) {
  const bool everything = product(p.result()) == 1;
  const Layout x = everything ? p.inputs[0] : unpacked(p.inputs[0]);
  std::vector<Reduction::Axis> axes = {{x.stored(), true}};
  Format format = Format::plain;
  if (!everything) {
    format = *x.format();
    axes.clear();
    for (const Axis& axis : physical_axes(x.shape(), format))
      axes.push_back({axis.extent, p.result()[axis.logical] != x.shape()[axis.logical]});
    if (format != Format::plain && p.result()[1] != x.shape()[1]) format = Format::plain;
  }
  Kernel kernel{"kancil:sum", {x}, {Layout(p.result(), Type::f32, format)}};
  const Reduction reduction(axes, kernel);
  const float scale = p.op.number("scale");
  const std::string& name = p.op.text("term");
  const auto term = name == "square" ? simd::Term::square
                    : name == "abs"  ? simd::Term::abs
                                     : simd::Term::identity;
  kernel.run = [reduction, scale, half = x.half(), term](const Call& call) {
    reduction(call, {call.in(0), call.out(0), 0, 0, 0, scale, half, term});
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

Reduction::Reduction(const std::vector<Axis>& axes, Kernel& kernel) {
  Shape extents = {1};
  std::vector<bool> summed = {false};
  for (const Axis& axis : axes) {
    if (axis.extent == 1) continue;
    if (axis.summed != summed.back()) {
      extents.push_back(1);
      summed.push_back(axis.summed);
    }
    extents.back() *= axis.extent;
  }
  for (size_t i = extents.size(); i-- > 0;)
    while (summed[i] && extents[i] > 1) {
      const int64_t inner = product(extents, i + 1, extents.size());
      const int64_t chunk = inner == 1 ? 256 * machine().lanes : inner <= 32 ? 512 : 32;
      stages_.push_back({product(extents, 0, i), extents[i], inner, chunk, 0});
      extents[i] = stages_.back().parts();
    }
  if (stages_.empty()) stages_.push_back({1, 1, product(extents, 0, extents.size()), 1, 0});
  for (Stage& stage : stages_)
    if (&stage != &stages_.back())
      stage.scratch = kernel.reserve(stage.outer * stage.parts() * stage.inner);
}

void Reduction::operator()(const Call& call, simd::SumRows whole) const {
  for (const Stage& stage : stages_) {
    const bool last = &stage == &stages_.back();
    float* to = last ? whole.out : call.temporary(stage.scratch);
    stage.run({whole.x, to, 0, 0, 0, last ? whole.scale : 1, whole.half, whole.term});
    whole.x = to, whole.half = false, whole.term = simd::Term::identity;
  }
}

void Reduction::Stage::run(simd::SumRows whole) const {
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

}  // namespace kancil
