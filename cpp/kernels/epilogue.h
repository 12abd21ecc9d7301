// How a kernel applies the expression that comes with its op. It takes one of these two forms, once
// it has listed its own inputs and outputs. If it takes neither, the expression runs after it.
#pragma once

#include <cmath>
#include <utility>

#include "kernels/evaluator.h"

namespace kancil {

// function(result + addend), for compiled loops and oneDNN's post-ops. Either may be missing. The
// kernel keeps the padding channels at zero, and says if its result may overwrite the addend.
struct SimpleEpilogue {
  // Empty if the problem has no epilogue, or another.
  static std::optional<SimpleEpilogue> of(const Problem& p);
  // False, with the kernel untouched, if a float32 sum would be stored in bfloat16.
  bool take(Kernel& kernel) const;

  bool only_clips() const { return function.empty() || function == "clip"; }
  float low() const { return function == "clip" ? a : -INFINITY; }
  float high() const { return function == "clip" ? b : INFINITY; }

  std::optional<size_t> addend = {};  // its place among the inputs. It has the result's layout
  bool wide_addend = false;
  std::string function = {};
  float a = 0, b = 0;
};

// Any expression, on parts of a kernel's result that are still in cache.
class Epilogue {
 public:
  // Empty, with the kernel untouched, if there is none or the result's layout does not suit it.
  static std::optional<Epilogue> take(const Problem& p, Kernel& kernel);
  // For an expression whose only result has the `layout`, and goes where the kernel chooses.
  static Epilogue take_prologue(const Problem& p, const Layout& layout, Kernel& kernel);

  // Finishes `rows` runs of `count` values that the kernel has written to its first output. They
  // start at element `at` of its memory, `pitch` apart. Every value needs this once; padding may
  // get it or not. Runs of some hundreds of values repay the call.
  void operator()(const Call& call, int64_t at, int64_t count, int64_t rows = 1,
                  int64_t pitch = 0) const;
  int64_t tile() const { return evaluator_.tile; }
  // For at most a tile of values that lie in `made` instead. The first result goes to `first`.
  void from(const Call& call, const float* made, int64_t at, int64_t count, void* first,
            Evaluator::Frame& frame) const;

 private:
  Epilogue(const Fusion& fusion, const std::vector<Layout>& inputs, std::optional<Type> forced);
  void gather(const Call& call, void* first, void** data, void** outputs) const;
  void list_operands(Kernel& kernel) const;

  size_t first_input_, operands_, first_output_, extras_;
  Broadcast broadcast_;
  Evaluator evaluator_;
};

}  // namespace kancil
