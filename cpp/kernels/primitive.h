// A oneDNN primitive inside a kernel.
#pragma once

#include "core/team.h"
#include "kernels/kernel.h"

namespace kancil {

// What every primitive here is made with. A scratchpad of the caller's is the only kind that is
// safe for concurrent runs, and strict math keeps the environment from lowering the precision.
dnnl::primitive_attr primitive_attributes();

class Primitive {
 public:
  // `arguments` are the DNNL_ARG ids of the pointers that each run passes. The scratchpad is
  // reserved in `owner`, whose implementation this names.
  Primitive(Kernel& owner, const char* kind, const dnnl::primitive_desc_base& descriptor,
            const std::vector<int>& arguments);

  // One more argument, which the descriptor does not describe.
  void add(int id, const Desc& desc) { arguments_.emplace(arguments_.end() - 1, id, desc); }

  // Pointers past the arguments are ignored. Returns WholeTeam's `met_invalid`.
  bool run(const Call& call, std::initializer_list<const void*> pointers) const;

 private:
  dnnl::primitive primitive_;
  dnnl::engine engine_;
  std::vector<std::pair<int, Desc>> arguments_;  // the scratchpad is last
  size_t scratchpad_;
};

}  // namespace kancil
