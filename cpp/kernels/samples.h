// Kernels that treat each sample alone, run depth first: a thread takes a sample through them all,
// so that tensors between them stay in cache. Each is an ordinary kernel, made for one sample and
// one thread.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

enum class Role {
  batched,  // its first axis is the batch
  shared,   // it is the same for every sample
  summed    // an output that is the sum of the samples'
};

// It lists the whole batch's operands, and its slices are the samples.
struct PerSample : Kernel {
  KernelPtr one;
  std::vector<Role> roles;  // of its inputs, then its outputs
};

// Null if no kernel of our own suits. It needs a Session of `single`, a device with one thread.
std::shared_ptr<PerSample> per_sample(Device& single, int threads, const Request& op,
                                      std::vector<Layout> inputs, const std::vector<Role>& roles);

// Operands are numbered as in chain.h. Those that never leave the chain are batched.
using SampleLink = std::pair<std::shared_ptr<PerSample>, std::vector<size_t>>;
Kernel chain_samples(int threads, const std::vector<SampleLink>& links, size_t inputs,
                     size_t outputs);

}  // namespace kancil
