// Loops on quantized tensors, whose codes are unsigned bytes with the channels last.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// A panel is two vectors of output channels. They lie in the order that packing to bytes undoes.
constexpr int64_t slot_of(int64_t channel, int64_t lanes) {
  const int64_t c = channel % (2 * lanes);
  return channel - c + c / 4 % 2 * lanes + c / 8 * 4 + c % 4;
}

// From a sum, once it is scaled, to the result. With an addend, the sum is first rounded to a code
// of its own: clip(round(sum), own_low, own_high) * own_gain + addend * addend_gain + shift.
struct Ending {
  bool floats, adds;
  float low, high, own_low, own_high, own_gain, addend_gain, shift;
};

// So many groups of four bytes, at this offset from a window's start.
struct Stretch {
  int64_t offset, quads;
};

// How four products become a sum. Pairs of them fit 16 bits only for weights from -64 to 64.
// `paired` saves a multiplication in four: it adds the pairs of two neighbouring quads in 16 bits
// too. The positive weights among such four must sum to at most 128, and the negative ones
// likewise.
enum class Dots { narrow, paired, widened, vnni };

// A convolution over some windows and channels. What is given by channel is in slots.
struct Windows {
  const uint8_t* x;
  const int64_t *from, *to;  // each window's offset in x, and in y and the addend
  int64_t count;
  const Stretch* stretches;
  int64_t stretch_count, channels;
  // Dense: a panel's vectors for each quad, or if `widened`, each as its even and odd bytes in 16
  // bits. Depthwise: for each panel and pair of stretches, its vectors of pairs of 16 bits.
  const void* weights;
  const int32_t* start;
  const float *gain, *bias;
  const uint8_t* addend;
  void* y;
  const Ending* ending;
  Dots dots;
};

// y = clip(round(a * a_gain + b * b_gain + shift)), for rows of `width`. b may be null.
struct Mixing {
  const uint8_t *a, *b;
  uint8_t* y;
  int64_t rows, width, y_row;
  float a_gain, b_gain, shift, low, high;
};

struct Int8Loops {
  void (*dense)(const Windows&);      // one panel
  void (*depthwise)(const Windows&);  // all panels. It reads whole ones of x
  void (*mix)(const Mixing&);
  // Of rows of `width`: the largest, or with a gain, round(their sum * gain + shift).
  void (*pool)(const uint8_t* const* rows, int64_t count, int64_t width, uint8_t* y, float gain,
               float shift);
  // Returns whether it met NaN.
  bool (*quantize)(const float* x, uint8_t* y, int64_t count, float scale, float zero);
  void (*dequantize)(const uint8_t* x, float* y, int64_t count, float scale, float zero);
};

}  // namespace kancil::simd
