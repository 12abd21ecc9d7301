// Cutting an axis into blocks.
#pragma once

#include <algorithm>

#include "core/layout.h"

namespace kancil {

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// A range in near-equal parts, which are whole units but for the last.
struct Cut {
  Range whole;
  int64_t unit, parts;
  int64_t units() const { return ceil_div(whole.count, unit); }
  int64_t longest() const { return std::min(ceil_div(units(), parts) * unit, whole.count); }
  Range operator[](int64_t i) const {
    if (parts == 1) return whole;
    const int64_t each = units() / parts, longer = units() % parts;
    const int64_t first = (i * each + std::min(i, longer)) * unit;
    return {whole.first + first, std::min((each + (i < longer)) * unit, whole.count - first)};
  }
};

inline Cut at_most(int64_t most, Range whole, int64_t unit) {
  return {whole, unit, ceil_div(whole.count, round_up(most, unit))};
}

}  // namespace kancil
