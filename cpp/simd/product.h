// A matrix product for operands that are already in cache, and the copies that put them there.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// The columns that one pass over `a` computes. A `b` of this width is read as a single stream.
constexpr int panel_of(Isa isa) { return lanes_of(isa) * (isa == Isa::avx512 ? 4 : 2); }

// c (m, n) = a (m, k) b (k, n), added to c if `accumulate`. Rows of b and c are dense.
struct Product {
  const float *a, *b;
  float* c;
  int64_t m, n, k, a_row, a_column, b_row, c_row;
  bool accumulate;
  // Memory that the next product reads, to be fetched while this one computes.
  const float* next = nullptr;
  int64_t next_count = 0;
  const float* bias = nullptr;  // added to each row
};

// The rows of `a` that go through the registers together.
constexpr int kStrip = 6;

// Memory to fetch during a product: runs that are `run_step` apart, of k cells that are `step`
// apart.
struct Ahead {
  const float* first;
  int64_t runs, run_step, step;
};

// The distances between strips of `a` and between panels of `b`, and what later products will read.
struct Packed {
  int64_t a_strip, b_panel;
  Ahead a, b;
};

// Copies `depth` rows of `width` into panels that are `step` apart. The source's rows, or if it is
// turned its columns, are dense and `pitch` apart.
struct Packing {
  const float* from;
  int64_t pitch, depth, width;
  float* to;
  int64_t step;
};

// Adjacent cells of a row that are adjacent in an image too, or that are all padding.
struct Run {
  int64_t offset, length;
  bool padding;
};

// Rows of a tile, `pitch` apart, whose windows in the image are `step` apart and have the same
// runs.
struct Windows {
  int64_t count, pitch, step;
  const Run *runs, *end;
};

// Positions of one bfloat16 sample, whose vectors of channels are `block` apart; and as many rows
// of a tile, `pitch` apart.
struct Strip {
  int64_t positions, channels, block, pitch;
};

struct ProductLoops {
  void (*multiply)(const Product&);
  void (*multiply_packed)(const Product&, const Packed&);
  // For a whose rows are dense, and b whose columns are, `b_row` apart.
  void (*dots)(const Product&);
  // These fill whole vectors, with zeros past the width. Strips are panels of kStrip columns, and
  // filling them may spoil a vector past each.
  void (*pack)(const Packing&);
  void (*pack_turned)(const Packing&);
  void (*pack_strips)(const Packing&);
  // Fills rows from their runs, or adds them to those. Filling may spoil a vector past each row.
  void (*gather)(float* rows, const float* image, const Windows&);
  void (*scatter)(const float* rows, float* image, const Windows&);
  // Both move whole vectors. Narrowing adds the bias, if any, and zeroes the padded channels.
  void (*widen)(const void* sample, const Strip&, float* rows);
  void (*narrow)(const float* rows, const float* bias, const Strip&, void* sample);
};

}  // namespace kancil::simd
