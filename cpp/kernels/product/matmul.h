// Matrix products, with either side transposed, broadcast batch axes and a bias along the rows.
// matmul.cpp chooses between oneDNN's and Kancil's own.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// A product of plain operands: (m, k) times (k, n), for each cell of the batch. Matrices that share
// their right side are joined into one, and so are those whose products are summed.
struct Matmul {
  explicit Matmul(const Problem& problem);

  // The kernel for plain operands in the device's precision.
  Kernel kernel(std::string implementation) const;

  const Problem& problem;
  bool transposed_a, transposed_b, biased, packs;
  int64_t m, n, k;
  Shape batch, a_batch, b_batch;  // of one rank
};

// Empty for a problem that is not on the allowlist.
std::optional<Kernel> onednn_matmul(const Matmul& matmul);

}  // namespace kancil
