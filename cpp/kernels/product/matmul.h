// Matrix products, with either side transposed, broadcast batch axes and a bias along the rows.
// matmul.cpp chooses among the implementations declared here.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// (m, k) times (k, n), for each cell of the batch. Matrices that share their right side are joined
// into one, and a vector is never called transposed.
struct Matmul {
  explicit Matmul(const Problem& problem);

  // The kernel for plain operands in the device's precision.
  Kernel kernel(std::string implementation) const;

  const Problem& problem;
  bool transposed_a, transposed_b, biased;
  int64_t m, n, k;
  Shape batch, a_batch, b_batch;  // of one rank
};

// These two are empty for a problem that is not on the allowlist. The first is for constant
// weights, which oneDNN lays out as it likes.
std::optional<Kernel> onednn_packed_matmul(const Matmul& matmul);
std::optional<Kernel> onednn_matmul(const Matmul& matmul);
// Takes any problem, with 64-bit offsets.
Kernel general_matmul(const Matmul& matmul);

}  // namespace kancil
