// Convolution on oneDNN's primitives.
#include <cmath>

#include "kernels/conv.h"
#include "kernels/primitive.h"
#include "simd/simd.h"

namespace kancil {
namespace {

using Tag = dnnl::memory::format_tag;
using Algorithm = dnnl::algorithm;

// Many of oneDNN's kernels compute offsets in 32 bits.
constexpr size_t kMostBytes = INT32_MAX;

std::optional<dnnl::post_ops> post_ops(const Conv& c) {
  dnnl::post_ops chain;
  if (c.adds) chain.append_sum();
  if (c.activation.empty()) return chain;
  const bool relu = c.a == 0 && std::isinf(c.b);
  const std::map<std::string, std::tuple<Algorithm, float, float>> known = {
      {"clip", {relu ? Algorithm::eltwise_relu : Algorithm::eltwise_clip, c.a, relu ? 0 : c.b}},
      {"leakyrelu", {Algorithm::eltwise_relu, c.a, 0}},
      {"elu", {Algorithm::eltwise_elu, c.a, 0}},
      {"sigmoid", {Algorithm::eltwise_logistic, 0, 0}},
      {"tanh", {Algorithm::eltwise_tanh, 0, 0}},
      {"swish", {Algorithm::eltwise_swish, 1, 0}},
      {"hardswish", {Algorithm::eltwise_hardswish, 1 / 6.f, 0.5f}},
      {"mish", {Algorithm::eltwise_mish, 0, 0}},
      {"gelu", {Algorithm::eltwise_gelu_erf, 0, 0}}};
  if (!known.contains(c.activation)) return std::nullopt;
  const auto [algorithm, alpha, beta] = known.at(c.activation);
  chain.append_eltwise(algorithm, alpha, beta);
  return chain;
}

struct Candidate {
  dnnl::primitive_desc descriptor;
  Layout x, w, y;
};

Tag tag_of(std::optional<Format> format, bool flat) {
  if (format == Format::channels_last) return flat ? Tag::nhwc : Tag::ndhwc;
  if (format == Format::blocked8) return flat ? Tag::nChw8c : Tag::nCdhw8c;
  if (format == Format::blocked16) return flat ? Tag::nChw16c : Tag::nCdhw16c;
  return Tag::any;
}

// The Formats to ask for, best first. An empty one leaves the choice to oneDNN.
std::vector<std::optional<Format>> formats(const Conv& c) {
  if (c.groups == 1 && c.direction == Direction::data) {
    // Blocks would pad the few channels that the kernel sums over.
    if (c.out_channels < 8) return {Format::channels_last, {}};
    // With a stride, oneDNN's own choice is channels-last, which needs a reorder on each side. Its
    // blocked kernels keep up for 1x1 filters, and on AVX2 for maps that are not narrow.
    const bool keeps_up = product(c.window.kernel) == 1 ||
                          (simd::isa() == simd::Isa::avx2 && c.window.out.back() >= 14);
    if (keeps_up && product(c.window.stride) > 1 && c.device.compute_type == Type::f32)
      return {c.own_format(), {}, Format::channels_last};
  }
  return {{}, Format::channels_last};
}

// 1-D is described as 2-D, which has more fast kernels.
std::optional<Candidate> describe(const Conv& c, std::optional<Format> format,
                                  const dnnl::post_ops& chain) {
  const Sliding s = c.window.widened(2);
  const auto dims = [](Shape leading, const Shape& spatial) {
    leading.insert(leading.end(), spatial.begin(), spatial.end());
    return leading;
  };
  const Type type = c.device.compute_type;
  const Tag tag = tag_of(format, s.rank() == 2);
  const Desc x(dims({c.batch, c.in_channels}, s.in), type, tag);
  const Desc y(dims({c.batch, c.out_channels}, s.out), type, tag);
  Shape weights = dims({c.out_channels / c.groups, c.in_channels / c.groups}, s.kernel), gaps,
        after;
  if (c.groups > 1) weights.insert(weights.begin(), c.groups);
  for (size_t i = 0; i < s.rank(); ++i) {
    gaps.push_back(s.dilation[i] - 1);
    after.push_back(std::max<int64_t>(s.after(i), 0));
  }
  const Desc w(weights, type, Tag::any), dw(weights, Type::f32, Tag::any);
  const Desc bias = c.biased ? Desc({c.out_channels}, Type::f32, Tag::a) : Desc();
  const dnnl::engine& engine = c.device.engine;
  const Algorithm direct = Algorithm::convolution_direct;
  dnnl::primitive_attr attributes = primitive_attributes();
  attributes.set_post_ops(chain);

  const auto kind = c.prefers_channels_last() ? dnnl::prop_kind::forward_inference
                                              : dnnl::prop_kind::forward_training;
  const dnnl::convolution_forward::primitive_desc forward(
      engine, kind, direct, x, w, bias, y, s.stride, gaps, s.before, after, attributes, true);
  if (!forward) return std::nullopt;
  const auto candidate = [&](const dnnl::primitive_desc& d, Desc in, Desc filters, Desc out) {
    return Candidate{d, Layout(c.x, in), Layout(c.w, filters), Layout(c.y, out)};
  };
  if (c.direction == Direction::forward)
    return candidate(forward, forward.src_desc(), forward.weights_desc(), forward.dst_desc());
  if (c.direction == Direction::data) {
    const dnnl::convolution_backward_data::primitive_desc d(
        engine, direct, x, w, y, s.stride, gaps, s.before, after, forward, attributes, true);
    if (d) return candidate(d, d.diff_src_desc(), d.weights_desc(), d.diff_dst_desc());
  } else {
    const dnnl::convolution_backward_weights::primitive_desc d(
        engine, direct, x, dw, y, s.stride, gaps, s.before, after, forward, attributes, true);
    if (d) return candidate(d, d.src_desc(), d.diff_weights_desc(), d.diff_dst_desc());
  }
  return std::nullopt;
}

// Whether some window steps over the whole axis, from the padding before it to that after it.
bool straddles(const Sliding& s, size_t axis) {
  if (s.dilation[axis] <= s.in[axis]) return false;
  for (int64_t o = 0; o < s.out[axis] && o * s.stride[axis] < s.before[axis]; ++o) {
    const int64_t start = o * s.stride[axis] - s.before[axis];
    if (start + round_up(-start, s.dilation[axis]) >= s.in[axis]) return true;
  }
  return false;
}

// On AVX-512, 3-D kernels give wrong results or write out of bounds if a padded depth or height is
// no longer than the window. In float32, only the weight gradient of a strided depth does.
bool too_shallow(const Conv& c, size_t axis) {
  const Sliding& s = c.window;
  if (s.rank() != 3 || axis == 2 || simd::isa() != simd::Isa::avx512) return false;
  if (s.in[axis] > s.reach(axis) || (s.before[axis] == 0 && s.after(axis) <= 0)) return false;
  return c.device.compute_type == Type::bf16 ||
         (c.direction == Direction::weights && axis == 0 && s.stride[0] > 1);
}

// oneDNN accepts windows that read only padding, but not all its kernels get them right.
bool within_limits(const Conv& c) {
  const Sliding& s = c.window;
  for (size_t i = 0; i < s.rank(); ++i)
    if (s.before[i] >= s.reach(i) || s.after(i) >= s.reach(i) || s.after(i) <= -s.stride[i] ||
        straddles(s, i) || too_shallow(c, i))
      return false;
  // Under emulation, AMX kernels were wrong for windows that abut and channels in a ragged block.
  const int64_t channels = c.in_channels / c.groups, stride = s.stride.back();
  if (c.suits_amx() && c.direction == Direction::forward && stride > 1 &&
      s.kernel.back() == stride && channels > 32 && channels % 32)
    return false;
  return s.rank() <= 3;
}

bool trusted(const Conv& c, const Candidate& candidate) {
  const size_t largest = std::max({candidate.x.bytes(), candidate.w.bytes(), candidate.y.bytes()});
  const size_t scratch = candidate.descriptor.scratchpad_desc().get_size();
  if (largest > kMostBytes || scratch > (4 * largest + (32 << 20)) * c.device.threads) return false;
  // SSE4.1 kernels read a fused sum's term with aligned loads, and only blocks are always aligned.
  const std::string name = candidate.descriptor.impl_info_str();
  if (c.adds && name.ends_with("sse41") && candidate.y.format() != Format::blocked8) return false;
  // The weight gradient is wrong for a map narrower than the stride, at least in bfloat16.
  if (c.direction == Direction::weights && c.window.in.back() < c.window.stride.back())
    return false;
  // The strided 1x1 weight gradient is wrong, or hangs, on channels-last input with a ragged block.
  return !(c.direction == Direction::weights && product(c.window.kernel) == 1 &&
           product(c.window.stride) > 1 && c.in_channels % 8 && !candidate.x.padded());
}

bool is_slow(const std::string& name) {
  return name.starts_with("ref") || name.find(":gemm:") != name.npos || name.starts_with("gemm:");
}

}  // namespace

std::optional<Kernel> onednn_conv(const Conv& c, bool even_slow) {
  const std::optional<dnnl::post_ops> chain = post_ops(c);
  if (!chain || !within_limits(c)) return std::nullopt;
  std::optional<Candidate> chosen;
  for (std::optional<Format> format : formats(c)) {
    const std::optional<Candidate> candidate = describe(c, format, *chain);
    if (!candidate || !trusted(c, *candidate)) continue;
    const std::string name = candidate->descriptor.impl_info_str();
    if (!is_slow(name) && candidate->x.format() && candidate->y.format()) {
      chosen = candidate;
      break;
    }
    if (even_slow && !chosen && !name.starts_with("ref")) chosen = candidate;
  }
  if (!chosen) return std::nullopt;

  Kernel kernel = c.kernel("", chosen->x, chosen->w, chosen->y);
  const std::vector<int> arguments[] = {
      {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS},
      {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC},
      {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}};
  const Primitive primitive(kernel, "convolution", chosen->descriptor,
                            arguments[static_cast<int>(c.direction)]);
  kernel.run = [primitive, biased = c.biased, adds = c.adds, y = chosen->y](const Call& call) {
    if (adds) copy_bytes(call.out(0), call.in(2 + biased), y.bytes());
    primitive.run(call, {call.in(0), call.in(1), call.out(0), biased ? call.in(2) : nullptr});
  };
  return kernel;
}

}  // namespace kancil
