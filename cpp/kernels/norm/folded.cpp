// A batch norm of y = x W, from x alone. With S the covariance of x, the variance of y is the
// diagonal of W'S W, so the norm is a change of the filters and a bias.
#include <array>

#include "kernels/conv/conv.h"
#include "kernels/norm/covariance.h"

namespace kancil {
namespace {

// The filters of a 1x1 convolution, packed: a row for each input channel, a column for each filter.
struct Filters {
  explicit Filters(const Shape& w) : layout(packed_weights(w, 0)), rows(w[1]), count(w[0]) {}

  int64_t first(int64_t filter) const { return filter / lanes * rows * lanes + filter % lanes; }
  // Calls body(its first filter, its filters, its offset) for each vector of filters.
  void each_vector(auto body) const {
    parallel_for(ceil_div(count, lanes), 8 * rows * lanes, [&](int64_t v, int) {
      body(v * lanes, std::min(lanes, count - v * lanes), v * rows * lanes);
    });
  }
  // For a vector of filters: the sums over the rows of term(row, its offset in the vector).
  std::array<double, 16> sums(int64_t width, auto term) const {
    std::array<double, 16> all = {};
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t j = 0; j < width; ++j) all[j] += term(row, row * lanes + j);
    return all;
  }

  Layout layout;
  int64_t rows, count, lanes = machine().lanes;
};

Layout blocked(const Shape& shape) {
  return {shape, Type::f32, machine().lanes == 16 ? Format::blocked16 : Format::blocked8};
}

struct Fold {
  enum Input { kX, kW, kScale, kBias };
  enum Output { kCentred, kFilters, kOffsets, kMean, kVariance, kSpread, kDrift };

  Fold(const Problem& p, Kernel& kernel)
      : filters(p.shape(kW)),
        covariance(kernel.inputs[kX], p.device.threads, kernel),
        eps(p.op.number("eps")),
        shift(kernel.reserve(filters.rows)),
        matrix(kernel.reserve(filters.rows * filters.rows)),
        doubts(kernel.reserve<bool>(filters.count)),
        chosen(kernel.reserve<int64_t>(filters.rows)) {
    const int64_t rows = filters.rows;
    const Matrix plain{{rows}, {1}}, packed = Matrix::packed(rows);
    multiply =
        plan_product({rows, filters.count, rows, plain, packed, packed}, p.device.threads, kernel);
  }

  // The rounding of S reaches a variance in proportion to what that would be if nothing cancelled.
  // The doubt also covers an S that has overflowed or underflowed.
  void find_doubts(const Call& call) const {
    constexpr double kMostCancelled = 16, kUnderflow = 1e-30;
    const float *s = call.temporary(matrix), *drift = call.out(kDrift);
    filters.each_vector([&](int64_t first, int64_t width, int64_t at) {
      const float *w = call.in(kW) + at, *spread = call.out(kSpread) + at;
      const auto variance =
          filters.sums(width, [&](int64_t, int64_t i) { return double(w[i]) * spread[i]; });
      const auto whole = filters.sums(width, [&](int64_t row, int64_t i) {
        const double square = s[row * (filters.rows + 1)] + double(drift[row]) * drift[row];
        return (square + kUnderflow) * w[i] * w[i];
      });
      for (int64_t j = 0; j < width; ++j)
        call.temporary<bool>(doubts)[first + j] =
            !(std::isfinite(variance[j]) && whole[j] <= kMostCancelled * (variance[j] + eps));
    });
  }

  // Takes S W again for the filters in doubt, as x'(x W).
  void settle_doubts(const Call& call) const {
    float* columns = call.temporary(matrix);
    int64_t* some = call.temporary<int64_t>(chosen);
    for (int64_t filter = 0; filter < filters.count;) {
      int64_t count = 0;
      for (; filter < filters.count && count < filters.rows; ++filter)
        if (call.temporary<bool>(doubts)[filter]) some[count++] = filter;
      if (count == 0) return;
      const auto each = [&](auto body) {
        for (int64_t j = 0; j < count; ++j)
          for (int64_t row = 0, at = filters.first(some[j]); row < filters.rows; ++row)
            body(columns[row * count + j], at + row * filters.lanes);
      };
      each([&](float& cell, int64_t at) { cell = call.in(kW)[at]; });
      covariance.times(call, call.out(kCentred), call.out(kDrift), columns, count);
      each([&](float cell, int64_t at) { call.out(kSpread)[at] = cell; });
    }
  }

  void operator()(const Call& call) const {
    float *shifts = call.temporary(shift), *drift = call.out(kDrift);
    covariance.measure(call, call.in(kX), call.out(kCentred), shifts, drift,
                       call.temporary(matrix));
    if (filters.layout.padded())
      for (const int output : {kFilters, kSpread})
        zero_bytes(call.out(output), filters.layout.bytes());
    multiply(call, {call.temporary(matrix), call.in(kW), call.out(kSpread)});
    find_doubts(call);
    settle_doubts(call);
    filters.each_vector([&](int64_t first, int64_t width, int64_t at) {
      const float *w = call.in(kW) + at, *spread = call.out(kSpread) + at;
      const auto applied = [&](const float* x) {
        return filters.sums(width, [&](int64_t row, int64_t i) { return double(x[row]) * w[i]; });
      };
      const auto shifted = applied(shifts), drifted = applied(drift);
      const auto variance =
          filters.sums(width, [&](int64_t, int64_t i) { return double(w[i]) * spread[i]; });
      float gains[16];
      for (int64_t j = 0, k = first; j < width; ++j, ++k) {
        call.out(kMean)[k] = shifted[j] + drifted[j];
        call.out(kVariance)[k] = std::abs(variance[j]);
        gains[j] = call.in(kScale)[k] / std::sqrt(std::abs(variance[j]) + eps);
        call.out(kOffsets)[k] = call.in(kBias)[k] - gains[j] * drifted[j];
      }
      float* folded = call.out(kFilters) + at;
      for (int64_t i = 0; i < filters.rows * filters.lanes; i += filters.lanes)
        for (int64_t j = 0; j < width; ++j) folded[i + j] = w[i + j] * gains[j];
    });
  }

  Filters filters;
  Covariance covariance;
  double eps;
  size_t shift, matrix, doubts, chosen;
  ProductRun multiply;
};

Kernel fold_norm(const Problem& p) {
  Kernel kernel{"kancil:fold_norm", p.inputs, p.op.outputs};
  const Layout x = blocked(p.shape(Fold::kX)), w = packed_weights(p.shape(Fold::kW), 0);
  kernel.inputs[Fold::kX] = kernel.outputs[Fold::kCentred] = x;
  kernel.inputs[Fold::kW] = kernel.outputs[Fold::kFilters] = kernel.outputs[Fold::kSpread] = w;
  kernel.may_overwrite = {{Fold::kCentred, Fold::kX}};
  kernel.flops = 1.0 * x.count() * x.shape()[1];
  kernel.run = Fold(p, kernel);
  return kernel;
}

// With r = 1 / deviation, a = scale r, P the gradient of the folded filters about the mean, and
// c = a r dscale: dscale = r colsum(W P), dW = P a - S W c, and dx loses x W (c / N) W' and a
// level.
struct Unfold {
  enum Input { kDirect, kProducts, kSums, kCentred, kW, kScale, kVariance, kSpread, kDrift };
  enum Output { kDx, kDw, kDscale };

  Unfold(const Problem& p, Kernel& kernel)
      : filters(p.shape(kW)),
        x(kernel.outputs[kDx]),
        positions(x.count() / filters.rows),
        eps(p.op.number("eps")),
        weighted(kernel.reserve(round_up(filters.count, filters.lanes) * (filters.rows + 1))),
        matrix(kernel.reserve((filters.rows + 1) * filters.rows)) {
    const int64_t rows = filters.rows, threads = p.device.threads;
    const Matrix plain{{rows}, {1}}, maps = by_positions(x.shape(), *x.format(), false);
    // The last row gives the level.
    square = plan_product({rows + 1, rows, filters.count, Matrix::packed(rows + 1),
                           Matrix::packed(rows).turned(), plain},
                          threads, kernel);
    correct = plan_product({positions, rows, rows, maps, plain, maps}, threads, kernel);
  }

  void operator()(const Call& call) const {
    const int64_t rows = filters.rows, lanes = filters.lanes;
    const float* drift = call.in(kDrift);
    if (filters.layout.padded()) zero_bytes(call.out(kDw), filters.layout.bytes());
    filters.each_vector([&](int64_t first, int64_t width, int64_t at) {
      const float *w = call.in(kW) + at, *spread = call.in(kSpread) + at;
      const float *products = call.in(kProducts) + at, *sums = call.in(kSums) + first;
      const auto along =
          filters.sums(width, [&](int64_t, int64_t i) { return double(w[i]) * products[i]; });
      const auto drifted =
          filters.sums(width, [&](int64_t row, int64_t i) { return double(drift[row]) * w[i]; });
      float *dw = call.out(kDw) + at, *own = call.temporary(weighted) + first * (rows + 1);
      double a[16], c[16];
      for (int64_t j = 0, k = first; j < width; ++j, ++k) {
        const double r = 1 / std::sqrt(call.in(kVariance)[k] + eps);
        const double dscale = r * (along[j] - drifted[j] * sums[j]);
        call.out(kDscale)[k] = dscale;
        a[j] = call.in(kScale)[k] * r, c[j] = a[j] * r * dscale;
        own[rows * lanes + j] = (c[j] * drifted[j] - a[j] * sums[j]) / positions;
      }
      const double share = -1.0 / positions;
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t j = 0, i = row * lanes; j < width; ++j, ++i) {
          dw[i] = (products[i] - double(drift[row]) * sums[j]) * a[j] - spread[i] * c[j];
          own[i] = w[i] * c[j] * share;
        }
    });
    float* m = call.temporary(matrix);
    square(call, {call.temporary(weighted), call.in(kW), m});
    correct(call, {call.in(kCentred), m, call.out(kDx), m + rows * rows, call.in(kDirect)});
    if (call.out(kDx) != call.in(kDirect)) x.clear_padding(call.out(kDx));
  }

  Filters filters;
  Layout x;
  int64_t positions;
  double eps;
  size_t weighted, matrix;
  ProductRun square, correct;
};

Kernel fold_norm_backward(const Problem& p) {
  Kernel kernel{"kancil:fold_norm", p.inputs, p.op.outputs};
  const Layout x = blocked(p.result()), w = packed_weights(p.shape(Unfold::kW), 0);
  for (const int i : {Unfold::kDirect, Unfold::kCentred}) kernel.inputs[i] = x;
  for (const int i : {Unfold::kProducts, Unfold::kW, Unfold::kSpread}) kernel.inputs[i] = w;
  kernel.outputs[Unfold::kDx] = x, kernel.outputs[Unfold::kDw] = w;
  kernel.may_overwrite = {{Unfold::kDx, Unfold::kDirect}};
  kernel.flops = 2.0 * x.count() * x.shape()[1];
  kernel.run = Unfold(p, kernel);
  return kernel;
}

const Family kFold("fold_norm", 0, fold_norm);
const Family kUnfold("fold_norm_backward", 0, fold_norm_backward);

}  // namespace
}  // namespace kancil
