// The products of one tile of attention.
#pragma once

#include <array>

#include "simd/attention.h"

namespace kancil::attention {

using simd::Rows;

inline const simd::AttentionLoops& loops() { return simd::loops<simd::AttentionLoops>(); }

// A product's right side, which is some rows or their transpose: packed into `room`, or left in
// place if that is null.
class Right {
 public:
  static Right of(const Rows& x, float* room);
  // The results must be tiles, and are multiplied by `factor`.
  static Right turned(const Rows& x, float* room, float factor = 1);

  // c = a times this, or with `times_turned` aᵀ times this, added to c if it `adds`. Meanwhile they
  // fetch what is needed `later`.
  using Later = std::array<Rows, 2>;
  void times(const Rows& a, const Rows& c, bool adds, const Later& later) const;
  void times_turned(const Rows& a, const Rows& c, bool adds, const Later& later) const;

 private:
  void multiply(const Rows& a, bool turns_a, const Rows& c, bool adds, const Later& later) const;

  const float* data_;
  int64_t row_, vector_;
  bool turned_ = false, packed_;
  float factor_ = 1;  // still to be applied
};

}  // namespace kancil::attention
