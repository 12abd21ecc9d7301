// How a product is cut up. A task owns a tile of the result and a share of the inner axis. It takes
// that share a block at a time: the block of b stays in the second cache, and chunks of a's rows
// stream past it.
#pragma once

#include "kernels/product/block.h"

namespace kancil {

struct Plan : ProductProblem {
  Plan(const ProductProblem& problem, int64_t threads);
  int64_t tasks() const { return product(batch) * rows.parts * columns.parts * shares.parts; }
  Range rows_of(int64_t part) const;

  int64_t lanes = machine().lanes;
  bool dots;  // both sides are dense along the inner axis, and one of them is thin
  bool packs_a, packs_b;
  int64_t deepest, depth_unit;  // of a block
  int64_t tallest;              // of a chunk
  Cut rows, columns, shares;

 private:
  void choose_blocks();
  int64_t row_unit() const;
  double time(int64_t threads) const;
  void share_out(int64_t threads);
};

}  // namespace kancil
