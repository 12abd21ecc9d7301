// What kernels know of the CPU. Nothing here is timed, so runs on one machine repeat.
//
// Cache sizes choose the size of a block, and never a kernel. Kernels compete by cost, whose unit
// is the time of one float32 multiply-add on one lane, at the peak rate.
#pragma once

#include "simd/simd.h"

namespace kancil {

struct Machine {
  simd::Isa isa;
  int64_t lanes;   // floats in a vector
  int64_t l1, l2;  // bytes of data in one core's caches
  // The bytes that a thread can count on finding in the last cache. Its reported size is no guide,
  // since other cores and other virtual machines share it.
  int64_t l3_share = 8 << 20;
  bool bf16, amx;
  bool vnni;          // whether it sums products of bytes in 32 bits
  double bf16_speed;  // the rate of multiply-adds in bfloat16 vectors, over that in float32

  // The cost of copying so many elements to another layout.
  double reorder_cost(double elements) const { return 2 * lanes * elements; }
};

const Machine& machine();

}  // namespace kancil
