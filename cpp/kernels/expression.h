// A fusion as a value: pointwise functions over operands that broadcast to one shape.
#pragma once

#include <string>
#include <vector>

namespace kancil {

// Its values are numbered: kMade for what a kernel around it makes, then the operands, then the
// terms.
struct Expression {
  static constexpr int kMade = 0;

  // A row of the tables in simd/elementwise.cpp with its constants, or "sum" with its scale.
  struct Term {
    std::string function;
    bool gradient;  // of a function of one element. Then `right` is dy
    float a, b;
    int left, right;  // `right` is -1 for a function of one element
    int output;       // its place among the results, or -1
    int shares;  // an earlier term's value, unread so far, that this gradient computes too; or -1
  };

  int value_of(size_t term) const { return 1 + operands + term; }
  bool is_operand(int value) const { return value > kMade && value < value_of(0); }

  size_t operands;
  size_t extras;  // the outputs that it adds to those of its op
  std::vector<Term> terms;
};

}  // namespace kancil
