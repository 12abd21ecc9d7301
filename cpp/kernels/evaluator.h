// Interprets an expression a tile at a time in the first cache, with the loops of eager calls.
#pragma once

#include "kernels/broadcast.h"

namespace kancil {

class Evaluator {
  static constexpr size_t kMostSteps = 96, kMostTemporaries = 40;

 public:
  static constexpr int64_t kTile = 1024;  // the most that `tile` can be

  // One thread's memory, for one tile after another.
  struct Frame {
    alignas(64) float temporaries[kMostTemporaries * (kTile / 4 + 16)];
    simd::Operand values[Broadcast::kMostOperands + kMostSteps];
    const void* wanted[2] = {};  // what the kernel reads next, to be fetched while it computes
    int64_t step = 0;            // from this tile to the next, if they are not neighbours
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
  int64_t tile =
      kTile;  // the values at a time, so that all that a step reads is in the first cache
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
  void aim(simd::UnarySpan& span, const Frame& frame) const;
  void place_temporaries();

  size_t inputs_;
  std::vector<size_t> streams_;  // the full-size operands
  size_t fetching_ = 0;          // the step that fetches their next tiles: the last long one
  std::vector<Step> steps_;
  std::vector<size_t> last_read_;  // the last step that reads each input and step
  simd::ElementwiseLoops::Binary copy_;
};

}  // namespace kancil
