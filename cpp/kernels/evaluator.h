// Interprets an expression a tile at a time in the first cache, with the loops of eager calls.
#pragma once

#include "kernels/broadcast.h"

namespace kancil {

class Evaluator {
  static constexpr size_t kMostSteps = 64, kMostTemporaries = 32;

 public:
  static constexpr int64_t kTile = 1024;

  // One thread's memory, for one tile after another.
  struct Frame {
    alignas(64) float temporaries[kMostTemporaries][kTile + 16];
    simd::Operand values[Broadcast::kMostOperands + kMostSteps];
  };

  // `inputs` are the made value and the operands. A result is stored as its op alone would store
  // it, in bfloat16 if all its full-size arguments are, unless `forced` gives the type.
  Evaluator(const Expression& expression, const std::vector<Layout>& inputs, const Shape& shape,
            std::optional<Type> forced = {});

  // `outputs` are whole tensors. Sums are left to the caller.
  void evaluate(const Broadcast::Tile& tile, void* const* outputs, Frame& frame) const;
  // Whether nothing reads the input once the output is written.
  bool may_overwrite(size_t output, size_t input) const;

  struct Sum {
    int value;  // in the frame, after `evaluate`
    size_t output;
    float scale;
  };
  std::vector<Sum> sums;
  std::vector<Type> types;  // of the outputs

 private:
  struct Step {
    simd::ElementwiseLoops::Unary unary;
    simd::ElementwiseLoops::Binary binary;  // a step with neither copies, and converts
    float a, b;
    int left, right, output;
    bool half = false;
    size_t temporary = 0;
    int shares = -1;     // the value that this gradient computes too
    size_t done_by = 0;  // the later step that does so for this one, or 0
  };

  int add(const Step& step);
  void share(int value);  // with the last step
  void place_temporaries();

  size_t inputs_;
  std::vector<Step> steps_;
  std::vector<size_t> last_read_;  // the last step that reads each input and step
  simd::ElementwiseLoops::Binary copy_;
};

}  // namespace kancil
