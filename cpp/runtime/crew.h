// Neighbouring steps that update state and need nothing of each other, as an optimizer's do. Most
// are too small to split over many threads, so those run side by side, each on one.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace kancil {

struct Program;

struct Crew {
  size_t first, end;                 // among the program's steps
  std::vector<size_t> whole, split;  // those that run on one thread, and on all
  std::vector<double> progress;      // the share of the crew's bytes, up to and with each step

  // Calls run(step) for each. It needs a Session.
  void run(const std::function<void(size_t)>& run) const;
};

// In the order of their steps.
std::vector<Crew> crews_of(const Program& program);

}  // namespace kancil
