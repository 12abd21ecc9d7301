// Sums and matrix products of int32. They are exact, and raise if a result does not fit.
#include "kernels/kernel.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

// No sum of products of two int32 can overflow it.
using Total = __int128;

// Sets each element of the result to total(call, its index), which adds up `terms` values.
template <class Function>
Kernel totals(const Problem& p, const char* name, int64_t terms, Function total) {
  Kernel kernel{"kancil:" + p.op.name, p.inputs, p.op.outputs};
  kernel.fallible = true;
  kernel.run = [=, count = product(p.result())](const Call& call) {
    std::atomic<bool> overflows = false;
    parallel_for(count, terms, [&](int64_t i, int) {
      const Total value = total(call, i);
      call.out<int32_t>(0)[i] = static_cast<int32_t>(value);
      if (value != static_cast<int32_t>(value)) overflows = true;
    });
    if (overflows) fail(name, ": a result does not fit in int32; convert with as_type('float')");
  };
  return kernel;
}

Kernel sum(const Problem& p) {
  const Shape strides = row_major_strides(p.shape(0));
  Odometer<1> kept, summed;
  for (size_t i = 0; i < strides.size(); ++i)
    (p.result()[i] == p.shape(0)[i] ? kept : summed).push(p.shape(0)[i], {strides[i]});
  const auto run = summed.pop();
  const int64_t runs = summed.count(), divisor = p.op.number("divisor");
  return totals(p, "sum", runs * run.extent, [=](const Call& call, int64_t i) {
    const int32_t* first = call.in<int32_t>(0) + kept.at(i)[0];
    Total total = 0;
    for (int64_t j = 0; j < runs; ++j) {
      const int32_t* x = first + summed.at(j)[0];
      for (int64_t k = 0; k < run.extent; ++k) total += x[k * run.steps[0]];
    }
    return total / divisor;
  });
}

Kernel matmul(const Problem& p) {
  const Shape& result = p.result();
  const size_t rank = result.size();
  Shape steps[2];
  for (size_t side : {0, 1}) {
    Shape shape = p.shape(side);
    shape.insert(shape.begin(), rank - shape.size(), 1);
    steps[side] = row_major_strides(shape);
    for (size_t i = 0; i < rank; ++i) steps[side][i] *= shape[i] > 1;
  }
  steps[0][rank - 1] = steps[1][rank - 2] = 0;
  Odometer<2> starts;
  for (size_t i = 0; i < rank; ++i) starts.push(result[i], {steps[0][i], steps[1][i]});
  const int64_t inner = p.shape(0).back(), columns = result.back();
  return totals(p, "matmul", inner, [=](const Call& call, int64_t i) {
    const auto [row, column] = starts.at(i);
    const int32_t *a = call.in<int32_t>(0) + row, *b = call.in<int32_t>(1) + column;
    Total total = 0;
    for (int64_t k = 0; k < inner; ++k) total += int64_t{a[k]} * b[k * columns];
    return total;
  });
}

const Family kSum("integer_sum", 0, sum), kMatmul("integer_matmul", 0, matmul);

}  // namespace
}  // namespace kancil
