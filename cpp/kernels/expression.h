// Pointwise functions fused into one value, and interpreted a tile at a time in the first cache.
#pragma once

#include "kernels/broadcast.h"

namespace kancil {

// Its text has a line for each term: `function a b left right output`. The constants are the bits
// of floats. The arguments number the operands and then the terms. `right` is -1 for a function of
// one element, and dy for its gradient, whose name ends in a prime. `output` is -1 unless the term
// is stored. All is float32.
class Expression {
 public:
  static constexpr int64_t kTile = 1024;

  Expression(const std::string& text, size_t operands);

  // `outputs` are whole tensors.
  void evaluate(const Broadcast::Tile& tile, void* const* outputs) const;
  // Whether nothing reads the operand once the output is written.
  bool may_overwrite(size_t output, size_t operand) const;

 private:
  static constexpr size_t kMostTerms = 32, kMostTemporaries = 16;

  struct Term {
    simd::ElementwiseLoops::Unary unary;
    simd::ElementwiseLoops::Binary binary;
    float a, b;
    int left, right, output;
    size_t temporary;
  };

  size_t operands_;
  std::vector<Term> terms_;
  std::vector<size_t> last_read_;  // the last term that reads each operand and term
};

// An expression around a kernel that makes its last operand, a tile at a time.
class Fused {
 public:
  // The other operands are the problem's inputs from `first` up to `last`, and the only output has
  // the `layout`. It sets the layouts of those inputs in `kernel`.
  Fused(const Problem& p, const char* attribute, size_t first, size_t last, const Layout& layout,
        Kernel& kernel);

  // `made` holds the `count` elements from `at`, which are at most a tile.
  void apply(const Call& call, const float* made, int64_t at, int64_t count, void* output) const;

 private:
  size_t first_, count_;
  Broadcast broadcast_;
  Expression expression_;
};

}  // namespace kancil
