// Ops that rearrange elements without changing them. Each has a whole and parts, and each part is
// a window on the whole. The parts are the outputs, but the inputs of a concat or a scatter.
#pragma once

#include "core/window.h"
#include "kernels/kernel.h"

namespace kancil {

// A part within the memory of the whole, so many bytes from its start.
using View = std::pair<Layout, size_t>;

// For tensors that are not empty. There are none if the op must, or had better, run as a kernel.
std::optional<std::vector<View>> views(const Request& op, const Layout& whole,
                                       const std::vector<Shape>& parts);
// The layout of an op's input that makes its only output a view in the layout `part`.
std::optional<Layout> viewed(const Request& op, const Shape& whole, const Layout& part);
// The layout that a view takes when it becomes a tensor, which any kernel may be given.
Layout settled(const Layout& view);

// A copy from the places that the runs' strides reach to those that their steps reach.
struct Move {
  std::vector<Run> runs;
  int64_t from = 0, to = 0;  // where they start, in elements
  size_t input = 0, output = 0;
};
// Makes them all in one pass, so that a tensor which several share is visited once.
std::function<void(const Call&)> copier(const std::vector<Move>& moves, Type type, bool streams);

// The blocked (N, C, positions) that has the memory of `x`, if `shape` only splits its last two
// axes. Also how many axes make up C.
std::optional<std::pair<Layout, size_t>> blocked_origin(const Layout& x, const Shape& shape);
// A transposition among the parts of a blocked channel axis, as in a channel shuffle.
std::optional<Kernel> shuffle(const Request& op, const Layout& x);

}  // namespace kancil
