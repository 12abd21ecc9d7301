// A recorded step: kernels bound to places in memory, replayed in order.
#pragma once

#include "kernels/kernel.h"
#include "runtime/crew.h"

namespace kancil {

// A region is the arena, then each external tensor, then each result.
struct Place {
  size_t region, offset;
};

struct Step {
  std::shared_ptr<Device> device;
  KernelPtr kernel;  // without a function for a step that runs on the host
  std::vector<Place> inputs, outputs;
  size_t scratch;  // in the arena
};

// Where a replay has stopped, with all that it has computed.
struct Pause {
  Buffer arena;
  size_t step = 0;
};

// Immutable, and each replay has its own arena, so several threads may replay one at once.
struct Program {
  // Computes a host step's outputs, in the layouts that its kernel lists.
  using Host = std::function<std::vector<Array>(size_t step, std::vector<Array> inputs)>;

  // `externals` must have the planned layouts. `clock`, if given, gets the time in seconds before
  // the first step and after each. A crew's steps share its time by their sizes.
  //
  // With a `pause`, it stops once a host step has had its inputs, and returns nothing. Given it
  // again, it takes that step's outputs and goes on. Only the last stretch may write results.
  std::vector<Array> replay(const std::vector<Array>& externals, const Host& host,
                            std::vector<double>* clock, Pause* pause) const;

  std::shared_ptr<Device> device;
  std::vector<Step> steps;
  size_t arena;
  std::vector<Layout> externals;
  std::vector<bool> written;  // for each external
  std::vector<Layout> results;
  std::vector<Crew> crews = crews_of(*this);
};

}  // namespace kancil
