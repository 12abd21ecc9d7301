// Layer normalization: rows of a plain tensor, with a scale and a bias for each column.
#include "kernels/kernel.h"
#include "simd/norm.h"

namespace kancil {
namespace {

// (x, scale, bias) to (y, mean, variance).
Kernel layer_norm(const Problem& p) {
  const int64_t width = p.inputs[1].count(), rows = p.inputs[0].count() / width;
  const float eps = p.op.number("eps");
  return {"kancil:norm", p.inputs, p.op.outputs, [=](const Call& call) {
            parallel_ranges(rows, 2 * width, [&](int64_t row, int64_t end, int) {
              simd::loops<simd::NormLoops>().rows(
                  {call.in(0) + row * width, call.in(1), end - row, width, eps}, call.in(2),
                  call.out(0) + row * width, call.out(1) + row, call.out(2) + row);
            });
          }};
}

// (x, dy, scale, mean, variance) to (dx, dscale, dbias). Each share of the rows has its own sums.
Kernel layer_norm_backward(const Problem& p) {
  const int64_t width = p.inputs[2].count(), rows = p.inputs[0].count() / width;
  const int64_t shares = std::min(rows, round_up(ceil_div(rows, 512), p.device.threads));
  const float eps = p.op.number("eps");
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.reserve(2 * shares * width);
  kernel.may_overwrite = {{0, 1}};
  kernel.run = [=](const Call& call) {
    float *dscale = call.temporary(0), *dbias = dscale + shares * width;
    parallel_for(shares, 2 * width * rows / shares, [&](int64_t share, int) {
      const int64_t row = rows * share / shares, end = rows * (share + 1) / shares;
      for (float* sums : {dscale, dbias}) std::fill_n(sums + share * width, width, 0.f);
      simd::loops<simd::NormLoops>().rows_gradient(
          {call.in(0) + row * width, call.in(2), end - row, width, eps}, call.in(1) + row * width,
          call.in(3) + row, call.in(4) + row, call.out(0) + row * width, dscale + share * width,
          dbias + share * width);
    });
    sum_parts(call.out(1), dscale, shares, width);
    sum_parts(call.out(2), dbias, shares, width);
  };
  return kernel;
}

const Family kForward("layer_norm", 0, layer_norm);
const Family kBackward("layer_norm_backward", 0, layer_norm_backward);

}  // namespace
}  // namespace kancil
