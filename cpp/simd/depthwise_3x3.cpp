#include "simd/depthwise_3x3.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// A column of a vector of channels.
struct Column {
  Vec top, middle, bottom;
  KANCIL_INLINE Vec onto(Vec sum, const Column& w) const {
    return sum + top * w.top + middle * w.middle + bottom * w.bottom;
  }
};

template <class T>
struct Columns {
  Cursor<const T> top, middle, bottom;
  KANCIL_INLINE Column next(int n, bool inside = true) {
    const T *a = top.next(), *b = middle.next(), *c = bottom.next();
    return inside ? Column{load(a, n), load(b, n), load(c, n)} : Column{};
  }
};

// Slides along the row. Each column is read once, and goes to the sums of all its windows.
template <int kStride, class T>
KANCIL_INLINE void slide(const Row3x3& s, int64_t channel, int n, Cursor<const T>& later) {
  static constexpr T kZeros[W] = {};
  const auto row = [&](const void* x) {
    return x ? Cursor<const T>{static_cast<const T*>(x) + channel + s.first * s.channels,
                               s.channels}
             : Cursor<const T>{kZeros, 0};
  };
  const float* w = s.w + channel * 9;
  Columns<float> filter{{w, W}, {w + 3 * W, W}, {w + 6 * W, W}};
  const Column left = filter.next(W), centre = filter.next(W), right = filter.next(W);
  const Vec bias = s.bias ? load(s.bias + channel, n) : Vec{};
  const Vec low = splat(s.low), high = splat(s.high);
  Columns<T> x{row(s.x[0]), row(s.x[1]), row(s.x[2])};
  Cursor<T> y{static_cast<T*>(s.y) + channel, s.channels};
  int64_t unread = s.width - s.first;
  Column in = x.next(n, (unread-- > 0) & (s.first == 0));
  Vec one = in.onto(bias, left), two{};  // sums over so many columns
  if (kStride == 1)
    in = x.next(n, unread-- > 0), two = in.onto(one, centre), one = in.onto(bias, left);
  for (int64_t count = s.count; count > 0; --count) {
    for (size_t i = 0; i < kStride * kStride * sizeof(T); i += 4)
      __builtin_prefetch(later.next(), 0, 2);
    if (kStride == 2) two = x.next(n, unread-- > 0).onto(one, centre);
    in = x.next(n, unread-- > 0);
    store(y.next(), clip(in.onto(two, right), low, high), n);
    if (kStride == 1) two = in.onto(one, centre);
    one = in.onto(bias, left);
  }
}

template <int kStride, class T>
[[gnu::noinline]] void depthwise_row(const Row3x3 s) {
  // The next row, which is fetched meanwhile.
  Cursor<const T> later{
      s.x[2] ? static_cast<const T*>(s.x[2]) + s.width * s.channels : static_cast<T*>(s.y),
      kStride == 1 ? W : 64 / sizeof(T)};
  int64_t channel = 0;
  for (; channel + W <= s.channels; channel += W) slide<kStride>(s, channel, W, later);
  if (channel < s.channels) slide<kStride>(s, channel, s.channels % W, later);
}

void convolve(const Row3x3& s) {
  with_type(s.half, [&]<class T>(T) {
    with_count<2>(s.stride, [&](auto stride) { depthwise_row<stride.value, T>(s); });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(Depthwise3x3Loops, convolve)

}  // namespace kancil::simd
