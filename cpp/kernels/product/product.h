// Kancil's matrix product on all threads, for matrices and for 1x1 convolutions.
#pragma once

#include <cmath>

#include "kernels/epilogue.h"

namespace kancil {

// Where the indices of one axis lie, in elements: `step` apart, in runs of `run` whose starts are
// `jump` apart. A run is a block of channels, or the positions of one sample.
struct Steps {
  static constexpr int64_t kEndless = int64_t{1} << 60;
  int64_t step, run = kEndless, jump = 0;
  bool endless() const { return run == kEndless; }
  int64_t operator[](int64_t i) const {
    return i < run ? i * step : i / run * jump + i % run * step;
  }
};

// One of its axes has a step of 1. The runs of a's rows if it is those, and of b's and c's columns,
// are whole vectors.
struct Matrix {
  Steps rows, columns;
  bool half = false;
  Shape batch = {};  // the stride of each leading axis, or 0 to broadcast

  Matrix turned() const { return {columns, rows, half, batch}; }
  // The packing in which the product reads a right side of `depth` rows without a copy:
  // (columns / lanes, depth, lanes).
  static Matrix packed(int64_t depth);
};

// c (m, n) = clip(a (m, k) b (k, n) + bias + addend) for each cell of the batch. The columns of c
// have the step of 1.
struct ProductProblem {
  int64_t m, n, k;
  Matrix a, b, c;
  Shape batch = {};
  float low = -INFINITY, high = INFINITY;
  // An element of a or b is a pair of bfloat16 along the inner axis, which k and the steps count.
  bool paired = false;
  bool sums_columns = false;  // of b, without a batch
};

struct ProductData {
  const void *a, *b;
  void* c;
  const float* bias = nullptr;   // one for each column
  const void* addend = nullptr;  // stored as c is, and may be c
  float* column_sums = nullptr;
  // Called for each finished part of c while it is in cache: `rows` stretches of `count` elements,
  // from `offset` and `pitch` apart.
  std::function<void(int64_t offset, int64_t rows, int64_t count, int64_t pitch)> finished =
      nullptr;
  // Tensors stored as c is, whose parts are fetched before those of c are finished.
  const void* soon[2] = {};
};

// Adds the product's scratch memory and tasks to the kernel, and returns what runs it.
using ProductRun = std::function<void(const Call&, const ProductData&)>;
ProductRun plan_product(const ProductProblem& problem, int threads, Kernel& kernel);

// The same for a kernel that has listed its own inputs and outputs, and whose first output is c.
// It takes the problem's epilogue too, and fills in that part of the data.
std::function<void(const Call&, ProductData)> plan_product(ProductProblem product,
                                                           const Problem& problem, Kernel& kernel);

}  // namespace kancil
