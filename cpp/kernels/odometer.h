// Walks a row-major index space, keeping an offset for each of several tensors.
#pragma once

#include <array>

#include "core/layout.h"

namespace kancil {

template <size_t kTensors>
class Odometer {
 public:
  using Steps = std::array<int64_t, kTensors>;
  struct Wheel {
    int64_t extent;
    Steps steps;
  };

  // Adds an axis inside the others, merged with its neighbour if all the tensors allow.
  void push(int64_t extent, Steps steps) {
    if (extent == 1) return;
    bool merges = !wheels_.empty();
    for (size_t t = 0; merges && t < kTensors; ++t)
      merges = wheels_.back().steps[t] == steps[t] * extent;
    if (merges)
      wheels_.back() = {wheels_.back().extent * extent, steps};
    else
      wheels_.push_back({extent, steps});
  }

  // Removes the innermost axis, for a loop to run over.
  Wheel pop() {
    if (wheels_.empty()) return {1, {}};
    const Wheel last = wheels_.back();
    wheels_.pop_back();
    return last;
  }

  const std::vector<Wheel>& wheels() const { return wheels_; }

  int64_t count() const {
    int64_t total = 1;
    for (const Wheel& wheel : wheels_) total *= wheel.extent;
    return total;
  }

  // For the first few tensors.
  void add_offsets(int64_t index, int64_t* offsets, size_t tensors) const {
    for (auto wheel = wheels_.rbegin(); wheel != wheels_.rend(); index /= wheel++->extent)
      for (size_t t = 0; t < tensors; ++t) offsets[t] += index % wheel->extent * wheel->steps[t];
  }

  Steps at(int64_t index) const {
    Steps offsets{};
    add_offsets(index, offsets.data(), kTensors);
    return offsets;
  }

 private:
  std::vector<Wheel> wheels_;
};

}  // namespace kancil
