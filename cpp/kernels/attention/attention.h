// Attention, a tile of scores at a time: what its two directions share. Each cell of the batch is
// one head of one sample.
#pragma once

#include "kernels/attention/right.h"
#include "kernels/cut.h"
#include "kernels/kernel.h"

namespace kancil::attention {

// The first inputs. The masks follow, then dropout's key, if any.
enum Input : size_t { kQ, kK, kV, kScale, kMasks };

// A tensor as a matrix for each cell. Its steps are 0 along the axes that it lacks.
struct Matrices {
  Matrices(const Layout& layout, const Shape& batch);
  int64_t offset(int64_t cell) const;
  Rows at(const void* data, int64_t cell, Range rows) const;

  Layout layout;
  Shape batch, steps;
  int64_t pitch, width;
};

// Some queries of a cell against some of its keys.
struct Tile {
  int64_t cell;
  Range queries, keys;
  simd::Scores shape;
  Rows in(float* data) const { return {data, shape.rows, shape.columns, shape.pitch}; }
};

struct Attention {
  // `result` is the shape of y. So many leading outputs may have the strides wished for.
  Attention(const Problem& p, const Shape& result, size_t strided);

  // The kernel's lists of layouts, and its count of operations for so many products of each width.
  Kernel kernel(int of_keys, int of_values) const;
  // A causal tile leaves out the keys that none of its queries sees, and so may have none.
  Tile tile(int64_t cell, Range queries, Range keys, int64_t pitch) const;
  simd::Mask mask(const Call& call, const Tile& tile, size_t index) const;
  // Fills a tile with its masked scores, given its keys turned and scaled.
  void score(const Call& call, const Tile& tile, const Right& k, float* to,
             const Right::Later& later) const;
  // Fills a tile with dropout's factors. They are those of one draw for all the scores.
  void draw(const Call& call, const Tile& tile, float* to) const;

  // Where the forward pass's outputs start among the inputs of the backward one.
  size_t saved() const { return kMasks + masks.size() + !dropout.empty(); }
  Rows in(const Call& call, size_t i, int64_t cell, Range rows) const {
    return inputs[i].at(call.in(i), cell, rows);
  }
  Rows out(const Call& call, size_t i, int64_t cell, Range rows) const {
    return outputs[i].at(call.out(i), cell, rows);
  }
  // Too few queries do not repay packing the keys and values.
  float* if_packing(float* room) const {
    return queries > std::min<int64_t>(32, width / 6) ? room : nullptr;
  }

  Shape batch;
  int64_t cells, queries, keys, width, value_width;
  std::string masks;            // the kind of each
  std::vector<double> dropout;  // none, or a weight's chance to stay and its factor if it does
  bool causal, keeps;           // never both
  std::vector<Matrices> inputs, outputs;
  int64_t most_keys, most_queries;  // of a tile
};

constexpr int64_t kRowUnit = 6;  // blocks of queries fill the product's tiles of registers

}  // namespace kancil::attention
