// Attention, a tile of scores at a time: what its two directions share. Each cell of the batch is
// one head of one sample.
#pragma once

#include "kernels/kernel.h"
#include "simd/attention.h"
#include "simd/product.h"

namespace kancil::attention {

inline const simd::AttentionLoops& loops() { return simd::loops<simd::AttentionLoops>(); }

// The first inputs. The masks follow, then dropout's key, if any.
enum Input : size_t { kQ, kK, kV, kScale, kMasks };

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// An axis in near-equal blocks, which start on multiples of `unit`.
struct Blocks {
  int64_t length, unit, count;
  int64_t longest() const { return ceil_div(ceil_div(length, unit), count) * unit; }
  Range operator[](int64_t i) const {
    const auto start = [&](int64_t i) { return ceil_div(length, unit) * i / count * unit; };
    return {start(i), std::min(start(i + 1), length) - start(i)};
  }
};

// A tensor as a matrix for each cell. Its steps are 0 along the axes that it lacks.
class Matrices {
 public:
  Matrices(const Layout& layout, const Shape& batch);
  int64_t offset(int64_t cell) const;
  simd::Rows at(const void* data, int64_t cell, int64_t row) const;

  Layout layout;
  Shape batch, steps;
  int64_t pitch, width;
};

// A right side for the product, in scratch memory.
struct Packed {
  float* data;
  int64_t depth;
};
Packed pack(const simd::Rows& from, int64_t rows, float* to, float factor = 1);
Packed pack_turned(const simd::Rows& from, int64_t rows, float* to, float factor = 1);

// `rows` of c = a b, with `depth` terms each, added to c if it `adds`. `later` is what to fetch.
struct Term {
  simd::Rows a;
  bool turned;  // a is stored as its transpose
  Packed b;
  simd::Rows c;
  int64_t rows, depth;
  bool adds = false;
  std::array<simd::Region, 2> later = {};
};
void multiply(const Term& term);

inline simd::Region region(const simd::Rows& x, int64_t rows) {
  return {x.first, x.width, rows, x.pitch};
}

// Some queries of a cell against some of its keys.
struct Tile {
  int64_t cell;
  Range queries, keys;
  simd::Scores shape;
  simd::Rows rows(float* data) const { return {data, shape.pitch, shape.columns}; }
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
  void score(const Call& call, const Tile& tile, Packed turned, float* to,
             std::array<simd::Region, 2> later) const;
  // Fills a tile with dropout's factors. They are those of one draw for all the scores.
  void draw(const Call& call, const Tile& tile, float* to) const;

  // Where the forward pass's outputs start among the inputs of the backward one.
  size_t saved() const { return kMasks + masks.size() + !dropout.empty(); }
  simd::Rows in(const Call& call, size_t i, int64_t cell, int64_t row) const {
    return inputs[i].at(call.in(i), cell, row);
  }
  simd::Rows out(const Call& call, size_t i, int64_t cell, int64_t row) const {
    return outputs[i].at(call.out(i), cell, row);
  }

  Shape batch;
  int64_t cells, queries, keys, width, value_width;
  std::string masks;            // the kind of each
  std::vector<double> dropout;  // none, or a weight's chance to stay and its factor if it does
  bool causal, keeps;           // never both
  std::vector<Matrices> inputs, outputs;
  int64_t most_keys, most_queries;  // of a tile that stays in cache
};

// Floats from one row of a tile to the next: whole cache lines, and an odd number of them, so that
// a column spreads over the cache's sets. Python gives kept weights the same.
constexpr int64_t pitch_of(int64_t keys) { return (ceil_div(keys, 16) | 1) * 16; }

}  // namespace kancil::attention
