// Blocks of matrices, and what one thread does with them.
#pragma once

#include "kernels/cut.h"
#include "kernels/product/product.h"
#include "simd/product.h"

namespace kancil {

// A matrix in memory, or a copy of its block from (`top`, `left`).
struct View {
  const void* data;
  Steps rows, columns;
  bool half = false;
  int64_t top = 0, left = 0;

  int64_t offset(int64_t row, int64_t column) const {
    return rows[row - top] + columns[column - left];
  }
  float* at(int64_t row, int64_t column) const {
    return static_cast<float*>(advance(const_cast<void*>(data), offset(row, column), half));
  }
  View turned() const { return {data, columns, rows, half, left, top}; }
  // Where the run of rows ends that has this one.
  int64_t run_end(int64_t row) const {
    return rows.endless() ? rows.run : row + rows.run - (row - top) % rows.run;
  }
  // The memory of a block, or of its first run.
  simd::Region region(Range down, Range across) const;
};

// Where a block of sums starts from, and how it ends. The addend is stored as the result is.
struct Ends {
  const float* bias = nullptr;
  const void* addend = nullptr;
  float low = -INFINITY, high = INFINITY;
};

struct Block {
  Range rows, columns, depth;
};

// Copies into float32. The columns of `to` are dense.
void copy_block(View from, const View& to, Range rows, Range columns);
// `p` brings what the views do not say: whether they are paired, and what to fetch.
void multiply_block(simd::Product& p, const View& a, const View& b, const View& c,
                    const Block& block, const Ends& finish);
// The same for dense rows of a and columns of b, one of which are few.
void multiply_by_dots(simd::Product& p, const View& a, const View& b, const View& c,
                      const Block& block, const Ends& finish);

}  // namespace kancil
