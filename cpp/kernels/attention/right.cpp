#include "kernels/attention/right.h"

#include "core/layout.h"
#include "core/machine.h"
#include "simd/product.h"

namespace kancil::attention {
namespace {

const simd::ProductLoops& products() { return simd::loops<simd::ProductLoops>(); }

}  // namespace

Right Right::of(const Rows& x, float* room) {
  const int64_t lanes = machine().lanes;
  Right b;
  b.packed_ = room, b.data_ = room ? room : x.first;
  b.row_ = room ? lanes : x.pitch, b.vector_ = room ? x.count * lanes : lanes;
  if (room) products().pack({x.first, x.count, x.width, x.pitch, lanes, room, b.row_, b.vector_});
  return b;
}

Right Right::turned(const Rows& x, float* room, float factor) {
  const int64_t lanes = machine().lanes;
  Right b = of(x, nullptr);
  b.turned_ = true, b.factor_ = factor;
  if (!room) return b;
  b.packed_ = true, b.data_ = room, b.row_ = lanes, b.vector_ = x.width * lanes, b.factor_ = 1;
  products().pack_turned({x.first, x.count, x.width, x.pitch, lanes, room, b.row_, b.vector_});
  if (factor != 1) loops().scale({room, 1, x.width * round_up(x.count, lanes), 0}, factor);
  return b;
}

void Right::times(const Rows& a, const Rows& c, bool adds, const Later& later) const {
  multiply(a, false, c, adds, later);
}

void Right::times_turned(const Rows& a, const Rows& c, bool adds, const Later& later) const {
  multiply(a, true, c, adds, later);
}

void Right::multiply(const Rows& a, bool turns_a, const Rows& c, bool adds,
                     const Later& later) const {
  simd::Product p{a.first, data_, c.first, c.count, c.width, a.width, a.pitch, 1, row_, c.pitch};
  if (turns_a) p.k = a.count, p.a_row = 1, p.a_column = a.pitch;
  if (turned_ && packed_) p.n = round_up(p.n, machine().lanes);
  p.accumulate = adds, p.b_vector = vector_;
  for (size_t i = 0; i < later.size(); ++i)
    p.later[i] = {later[i].first, later[i].width, later[i].count, later[i].pitch};
  (turned_ && !packed_ ? products().dots : products().multiply)(p);
  if (factor_ != 1) loops().scale(c, factor_);
}

}  // namespace kancil::attention
