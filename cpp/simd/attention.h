// What attention does between its products, to a tile of scores: a row for each query.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Rows are `pitch` apart, and have room for whole vectors. Row r sees `seen + r` of the columns at
// most, and its weights are 0 in the others.
struct Scores {
  int64_t rows, columns, pitch, seen;
};

// Rows of a tensor, each dense.
struct Rows {
  float* first;
  int64_t count, width, pitch;
};

// A tile of a mask. A step is 0 along an axis that is broadcast.
struct Mask {
  enum Kind : char {
    kAdds = '+',
    kSubtracts = '-',
    kMultiplies = '*',
    kDivides = '/',
    kZeroes = '&',  // multiplies, and gives 0 where it is 0, even against NaN
    kKeeps = '?',   // int32: the score where it is not 0, and else -inf
  } kind;
  const float* first;
  int64_t row, column;
};

// A query's weights are exp(score - peak) * share. Until its last tile, `share` is their sum.
struct Softmax {
  float peak, share;
};

struct AttentionLoops {
  void (*scale)(const Rows&, float factor);
  void (*mask)(const Scores&, float* scores, const Mask&);
  // Turns the scores into exp(score - peak). Unless the tile is the `first`, it scales each sum and
  // row of `y` to the new peak.
  void (*weigh)(const Scores&, float* scores, Softmax*, const Rows& y, bool first);
  // Makes each sum a share, and multiplies its row by it. A sum of 0 gives the share `if_none`.
  void (*finish)(Softmax*, const Rows&, float if_none);
  // Takes the gradient of the weights that met the values, in `slopes`, to `factor` times that of
  // the scores. Unless those weights were `kept` and have no dropout, it puts them in `weights`,
  // which must hold the scores if nothing was kept.
  void (*backward)(const Scores&, const float* kept, const Softmax*, const float* dropout,
                   const Rows& y, const Rows& dy, float factor, float* weights, float* slopes);
  // Adds the tile to rows that are `pitch` apart, which may be 0.
  void (*add_to)(const Scores&, const float* slopes, float* to, int64_t pitch);
};

}  // namespace kancil::simd
