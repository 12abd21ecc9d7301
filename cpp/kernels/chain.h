// Kernels that treat each block of channels alone, run depth first: a thread takes a block through
// them all, so that what one kernel writes is still in cache for the next.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// Operands are numbered through the chain's inputs, its outputs, then tensors that never leave it.
struct Link {
  KernelPtr kernel;
  std::vector<size_t> operands;  // the kernel's inputs, then its outputs
};

// The number of slices that a tensor gives, or 0 if they would not fit the cache or the threads.
int64_t slices_of(const Layout& layout, int threads);

// Every link must have the same number of slices.
Kernel chain(const Device& device, const std::vector<Link>& links, size_t inputs, size_t outputs);

}  // namespace kancil
