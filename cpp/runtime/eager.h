// Runs ops one at a time, converting their inputs to the layouts that their kernels want.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// A kernel with all its memory taken, so that running it cannot run out. These need a Session.
class Bound {
 public:
  // `disposable` marks the inputs that may be overwritten.
  Bound(Device& device, Session& session, KernelPtr kernel, std::vector<Array> inputs,
        const std::vector<bool>& disposable = {});
  void run(Session& session);

  std::vector<Array> outputs;
  // The reorders that were run for it, then its own kernel, with the times in seconds.
  struct Run {
    KernelPtr kernel;
    double start, end;
  };
  std::vector<Run> runs;

 private:
  std::vector<Array> inputs_;
  Buffer scratch_;
};

// A copy in the given layout, which may be the one it has.
Array convert(Device& device, Session& session, const Array& array, const Layout& layout);

}  // namespace kancil
