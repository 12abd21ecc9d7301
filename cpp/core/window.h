// Where some of a tensor's elements lie, such as those of a slice or a transposition.
#pragma once

#include "core/layout.h"

namespace kancil {

// A step along a run moves `stride` in what is looked at, and `step` in the window's own row-major
// index. Strides may be negative.
struct Window {
  std::vector<Run> runs;
  int64_t offset = 0;

  static Window strided(const Shape& shape, const Shape& strides, int64_t offset = 0);
  // The way back, from what it looks at to its own index.
  Window inverse() const;
  // A window on a tensor's row-major index, as one on its memory. There is none if the layout is
  // padded, or if the window cuts across its blocks.
  std::optional<Window> through(const Layout& layout) const;
  bool ascends() const;
};

}  // namespace kancil
