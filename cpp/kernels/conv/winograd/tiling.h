// Convolution with Winograd's transforms, as a matrix product at each point of a tile.
//
// Its rows are tiles, and its sum runs over channels and terms: the pieces of a tile that cut.h
// makes, in each slice of the first axis that the window reaches. A slice is transformed once, for
// all the windows that read it.
#pragma once

#include <array>

#include "kernels/conv/conv.h"
#include "kernels/conv/winograd/cut.h"
#include "simd/product.h"

namespace kancil::winograd {

using simd::Points;
using simd::TileRange;
using Start = std::array<int64_t, 3>;

// The longest sum that is taken in one go. The output transform magnifies its rounding.
constexpr int64_t kMostTerms = 512;
constexpr int64_t kFewestTiles = 3;  // in a task that is made small for the sake of many threads

// Where a set of Points lives. Odd numbers of cache lines between rows, and between points, keep
// them from competing for the same sets of the cache.
struct Matrices {
  int64_t row, point, size;
  size_t offset = 0;

  Matrices(int64_t points, int64_t rows, int64_t columns, int64_t spare_rows = 0)
      : row(columns <= 64 ? columns : round_up(columns, 32) + 16),
        point(round_up(rows * row, 32) + 16),
        size(points * point + round_up(spare_rows * row, 16)) {}
  Points at(const void* memory, int64_t copy, int64_t first_row = 0, int64_t column = 0) const {
    const auto* start =
        reinterpret_cast<const float*>(static_cast<const std::byte*>(memory) + offset);
    return {const_cast<float*>(start) + copy * size + first_row * row + column, row, point};
  }
  void reserve(Kernel& kernel, int64_t copies) { offset = kernel.reserve(size * copies); }
};

inline Points moved(Points p, int64_t rows, int64_t columns = 0, int64_t points = 0) {
  return {p.data + points * p.point + rows * p.row + columns, p.row, p.point};
}

// A size of transform, and the window as three axes that are cut for it.
struct Method {
  const simd::Transforms& loops;
  Sliding window;
  std::array<Cut, 3> cuts;
};

// The source's slices of one phase of the first axis. Windows read `halo` more than they are many.
struct Stack {
  int64_t start, halo;
};

// One filter: from a piece of a stack's tiles, `shift` slices down.
struct Term {
  int64_t stack, shift, piece;
  uint64_t live;  // a bit for each point at which it is not always zero
  Shape taps;
};

// The target's tiles from one start, and what is summed for them.
struct Phase {
  Start start;
  std::vector<Term> terms;
};

// Columns in strips, whose slices are dealt out to tasks in order. A task takes them in chunks.
struct Strips {
  int64_t count, tasks, chunk;  // the last counts slices
  int64_t widest, longest;      // a strip's columns, and a task's slices
};

struct Tiling {
  Tiling(const Conv& c, const Method& method);

  int64_t width(int64_t index) const { return std::min(panel, out - index * panel); }
  int64_t rows() const { return columns * slices; }
  // The columns between the pieces of so many channels. Fewer than a vector lie side by side.
  int64_t span(int64_t channels) const { return narrow ? source.channels : channels; }
  // Room for the transformed source: so many slices and columns, and more slices to slide over.
  Matrices source_room(int64_t slices, int64_t columns, int64_t channels, int64_t slid = 0) const;
  // The matrix at a point that a term multiplies, in a source of so many columns and channels.
  const float* source_of(const Term& term, Points v, int64_t point, int64_t columns,
                         int64_t channels) const {
    return moved(v, term.shift * columns, term.piece * span(channels), term.stack * points + point)
        .data;
  }

  // Chunks of about `rows` tiles, for a multiple of `workers` tasks if there are enough.
  Strips strips(int64_t rows, int64_t workers, bool one_task_each = false) const;
  // Calls body(range, v) for each chunk of a task, once these channels of x are transformed in v.
  void slide(const Strips& strips, int64_t task, const void* x, int64_t channel, int64_t channels,
             Points v, const std::function<void(const TileRange&, Points)>& body) const;
  // Transforms the whole source on all threads. Each `group` of channels goes to to(its index),
  // where the pieces are as far apart as for `channels`.
  void transform_source(const void* x, int64_t group, int64_t channels,
                        const std::function<Points(int64_t)>& to) const;
  simd::FilterRange filters(const Term& term, int64_t row, int64_t rows, int64_t index) const {
    return {filter_vectors, taps, row, rows, index * panel, width(index), term.taps.data()};
  }
  // Whether so many floats at each point push one another out of a core's cache.
  bool spills(int64_t floats) const { return 4 * floats * points > machine().l2; }
  void multiply(simd::Product p) const;

  simd::Transforms loops;
  int64_t vector, threads, points;
  bool transposed, narrow;
  simd::TiledImages source, target;
  std::vector<Stack> stacks;
  std::vector<Start> pieces;
  std::vector<Phase> phases;
  int64_t columns, slices, halo = 0, most_terms = 0;
  int64_t in, out, panel, panels, filter_vectors, taps;

 private:
  void list_terms(const Method& method);
  // Where a task starts, among the slices of all strips.
  int64_t first_unit(const Strips& strips, int64_t task) const;
  void transform(const void* x, int64_t stack, const TileRange& range, int64_t channels,
                 Points to) const;

  void (*product_)(const simd::Product&);
};

// The output, or the input's gradient.
void plan_convolution(const Conv& c, const Tiling& tiling, Kernel& kernel);
void plan_gradient(const Tiling& tiling, Kernel& kernel);

}  // namespace kancil::winograd
