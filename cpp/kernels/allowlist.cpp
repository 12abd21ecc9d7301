#include "kernels/allowlist.h"

#include <numeric>

namespace kancil {
namespace {

constexpr int64_t kMostChannels = 4096, kLargestBatch = 1 << 14;
constexpr int64_t kLongestMap[] = {1 << 16, 4096, 512};  // a side, for 1 to 3 spatial axes
constexpr int64_t kMostTaps[] = {31, 11, 7};             // likewise; in groups, no more than in 2-D
constexpr int64_t kLongestStride = 5, kLargestPatch = 32, kMostDilation = 32;
constexpr int64_t kLongestSide = 1 << 20, kLongestBatchedSide = 1024;
// oneDNN keeps one running sum, which drifts. The terms of a weight gradient mostly cancel.
constexpr int64_t kLongestSum = 1 << 15, kLongestGradientSum = 1 << 18;

// Whether the window moves along this axis as those of ordinary networks do.
bool ordinary(const Conv& c, size_t axis) {
  const Sliding& s = c.window;
  const int64_t in = s.in[axis], taps = s.kernel[axis], stride = s.stride[axis];
  const int64_t reach = s.reach(axis), padding = std::max(s.before[axis], s.after(axis));
  if (in > kLongestMap[s.rank() - 1] || in < stride || s.after(axis) <= -stride) return false;
  if (padding > reach / 2) return false;
  // The map holds the window, or with padding in 3-D more than that. Maps of 1 and 2 end many nets.
  if (s.rank() == 3 && axis < 2 ? padding > 0 && in <= reach : in < reach && reach > 3)
    return false;
  if (s.dilation[axis] > (product(s.stride) == 1 ? kMostDilation : 1)) return false;
  if (product(s.kernel) == 1) return stride <= 2;
  if (c.groups == 1 && taps == stride && padding <= 0) return taps <= kLargestPatch;
  const int64_t most_taps = kMostTaps[std::max<size_t>(s.rank() - 1, c.groups > 1)];
  return taps <= most_taps && stride <= std::min(taps, kLongestStride);
}

// oneDNN folds the columns of an unpadded, strided window into its channels, and on AMX then
// misreads the weights unless those fill whole blocks. Patches are common, so only AMX loses them.
bool folds_raggedly(const Conv& c) {
  const Sliding& s = c.window;
  const int64_t taps = s.kernel.back(), stride = s.stride.back();
  return c.direction == Direction::forward && c.groups == 1 && c.in_channels > 32 &&
         c.in_channels % 32 && s.before.back() == 0 && std::gcd(taps, stride) > 1 &&
         (taps != stride || c.suits_amx());
}

// On AMX, 1x1 kernels copy input that is strided or has odd channels, and in 3-D skip planes.
bool copies_planes(const Conv& c) {
  const Sliding& s = c.window;
  const int64_t summed = c.direction == Direction::data ? c.out_channels : c.in_channels;
  return c.suits_amx() && s.rank() == 3 && product(s.kernel) == 1 &&
         c.direction != Direction::weights && (product(s.stride) > 1 || summed / c.groups % 2);
}

// For a strided input gradient, oneDNN copies dy on AMX and where the stride does not divide the
// width. The copy of a row can run into the next, and so out of a buffer that has no row to spare.
bool overruns_its_copy(const Conv& c) {
  const Sliding& s = c.window;
  const size_t last = s.rank() - 1;
  const auto margin = [&](size_t axis, int64_t padding) {
    return s.reach(axis) - 1 - padding >= s.stride[axis];
  };
  for (size_t axis = 0; axis < last; ++axis)
    if (margin(axis, s.before[axis]) || margin(axis, s.after(axis))) return false;
  return c.groups == 1 &&
         (s.in[last] % s.stride[last] || (c.suits_amx() && margin(last, s.before[last])));
}

// After a block of channels that is not full, the older bfloat16 weight gradient adds the gap
// between a window's rows twice.
bool skips_rows(const Conv& c) {
  const Sliding& s = c.window;
  return c.direction == Direction::weights && c.in_channels / c.groups % 16 &&
         product(s.dilation) > s.dilation.back();
}

}  // namespace

bool allowed(const Conv& c) {
  if (c.window.rank() > 3 || c.batch > kLargestBatch ||
      std::max(c.in_channels, c.out_channels) > kMostChannels)
    return false;
  for (size_t axis = 0; axis < c.window.rank(); ++axis)
    if (!ordinary(c, axis)) return false;
  return !folds_raggedly(c) && !copies_planes(c);
}

// A batch of long products can be summed wrongly, and offsets have 32 bits.
bool allowed(const Matmul& p) {
  const int64_t count = product(p.batch), longest = std::max({p.m, p.n, p.k});
  if (p.a_batch != p.b_batch || count > kLargestBatch) return false;
  if (longest > (count > 1 ? kLongestBatchedSide : kLongestSide)) return false;
  if (p.k > (p.transposed_a && p.m > 1 ? kLongestGradientSum : kLongestSum)) return false;
  return count * std::max({p.m * p.k, p.k * p.n, p.m * p.n}) < 1 << 28;
}

bool allowed(const dnnl::primitive_desc& descriptor) {
  if (!descriptor) return false;
  const std::string name = descriptor.impl_info_str();
  // One implementation may wrap another, whose name then follows a plus.
  const auto generated = [&](size_t at) {
    const std::string rest = name.substr(at);
    return rest.starts_with("jit") || rest.starts_with("brg") || rest.starts_with("brdgmm");
  };
  return generated(0) && generated(name.rfind('+') + 1);
}

bool allowed(const Conv& c, const dnnl::primitive_desc& descriptor, const Layout& x,
             const Layout& w, const Layout& y, bool adds) {
  if (!allowed(descriptor) || !x.format() || !y.format()) return false;
  // Offsets have 32 bits, and some kernels ask for huge scratch memory.
  const size_t largest = std::max({x.bytes(), w.bytes(), y.bytes()});
  const size_t scratch = descriptor.scratchpad_desc().get_size();
  if (largest > INT32_MAX || scratch > (4 * largest + (32 << 20)) * c.device.threads) return false;
  const std::string name = descriptor.impl_info_str();
  const bool weights = c.direction == Direction::weights, pointwise = product(c.window.kernel) == 1;
  // SSE4.1 kernels read a fused sum's term with aligned loads, and only blocks are always aligned.
  if (adds && name.ends_with("sse41") && y.format() != Format::blocked8) return false;
  // AMX's older kernels mishandle the last rows of a 1x1 convolution, and of a weight gradient.
  if (name.starts_with("jit") && name.ends_with("amx") && (weights || pointwise)) return false;
  if (name.starts_with("brgconv_strided") && overruns_its_copy(c)) return false;
  if (name.starts_with("jit_bf16") && skips_rows(c)) return false;
  // The strided 1x1 weight gradient is wrong, or hangs, on channels-last input with a ragged block.
  return !(weights && pointwise && product(c.window.stride) > 1 && c.in_channels % 8 &&
           !x.padded());
}

}  // namespace kancil
