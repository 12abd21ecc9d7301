// Layer normalization: rows of a plain tensor, with a scale and a bias for each column.
#include "kernels/epilogue.h"
#include "simd/norm.h"

namespace kancil {
namespace {

// Calls body(first row, rows) for pieces of [row, end), each followed by the epilogue.
template <class Body>
void in_pieces(const Call& call, const std::optional<Epilogue>& epilogue, int64_t row, int64_t end,
               int64_t width, Body body) {
  for (int64_t rows; row < end; row += rows) {
    rows = epilogue ? std::min(end - row, ceil_div(2 * Evaluator::kTile, width)) : end - row;
    body(row, rows);
    if (epilogue) (*epilogue)(call, row* width, rows* width);
  }
}

// (x, scale, bias) to (y, mean, variance).
Kernel layer_norm(const Problem& p) {
  const int64_t width = p.inputs[1].count(), count = p.inputs[0].count() / width;
  const float eps = p.op.number("eps");
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.run = [=, epilogue = Epilogue::take(p, kernel)](const Call& call) {
    parallel_ranges(count, 2 * width, [&](int64_t begin, int64_t end, int) {
      in_pieces(call, epilogue, begin, end, width, [&](int64_t row, int64_t rows) {
        simd::loops<simd::NormLoops>().rows(
            {call.in(0) + row * width, call.in(1), rows, width, eps}, call.in(2),
            call.out(0) + row * width, call.out(1) + row, call.out(2) + row);
      });
    });
  };
  return kernel;
}

// (x, dy, scale, mean, variance) to (dx, dscale, dbias). Each share of the rows has its own sums.
Kernel layer_norm_backward(const Problem& p) {
  const int64_t width = p.inputs[2].count(), rows = p.inputs[0].count() / width;
  const int64_t shares = std::min(rows, round_up(ceil_div(rows, 512), p.device.threads));
  const float eps = p.op.number("eps");
  Kernel kernel{"kancil:norm", p.inputs, p.op.outputs};
  kernel.reserve(2 * shares * width);
  kernel.may_overwrite = {{0, 1}};
  kernel.run = [=, epilogue = Epilogue::take(p, kernel)](const Call& call) {
    float *dscale = call.temporary(0), *dbias = dscale + shares * width;
    parallel_for(shares, 2 * width * rows / shares, [&](int64_t share, int) {
      const int64_t begin = rows * share / shares, end = rows * (share + 1) / shares;
      for (float* sums : {dscale, dbias}) std::fill_n(sums + share * width, width, 0.f);
      in_pieces(call, epilogue, begin, end, width, [&](int64_t row, int64_t count) {
        simd::loops<simd::NormLoops>().rows_gradient(
            {call.in(0) + row * width, call.in(2), count, width, eps}, call.in(1) + row * width,
            call.in(3) + row, call.in(4) + row, call.out(0) + row * width, dscale + share * width,
            dbias + share * width);
      });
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
