// int8 convolutions and products on oneDNN's primitive. It is told of no zero points, which few of
// its kernels take: they are folded into the bias, and a copy of x is padded with its own.
#include <numeric>
#include <utility>

#include "kernels/allowlist.h"
#include "kernels/int8/int8.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

using Tag = dnnl::memory::format_tag;
using Algorithm = dnnl::algorithm;

// AMX's blocks hold 64 bytes, where the allowlist counts 32 bfloat16. See it for the faults.
bool is_allowed(const Int8Conv& c, const Problem& p, bool pads) {
  const Sliding& s = c.window;
  if (c.form == "transposed") return false;
  if (c.form != "conv")
    return s.in[0] <= 1 << 16 && std::max(c.in_channels, c.out_channels) <= 1 << 14;
  const Problem bare{p.device, p.op, {p.inputs[0], p.inputs[1]}};
  const bool folds =
      (pads || s.before.back() == 0) && std::gcd(s.kernel.back(), s.stride.back()) > 1;
  const bool copies =
      s.rank() == 3 && c.taps == 1 && (product(s.stride) > 1 || c.in_channels / c.groups % 4);
  return allowed(Conv(bare, Direction::forward)) &&
         !(folds && c.in_channels > 16 && c.in_channels % 64) && !(machine().amx && copies);
}

dnnl::post_ops ending_of(const simd::Ending& e) {
  dnnl::post_ops chain;
  if (e.adds) {
    chain.append_eltwise(Algorithm::eltwise_clip, e.own_low, e.own_high);
    chain.append_eltwise(Algorithm::eltwise_round, 0, 0);
    chain.append_eltwise(Algorithm::eltwise_linear, e.own_gain, e.shift);
    chain.append_sum(e.addend_gain);
  }
  if (!e.floats && (e.low > 0 || e.high < 255))
    chain.append_eltwise(Algorithm::eltwise_clip, e.low, e.high);
  return chain;
}

// oneDNN's packing of the codes, and after it each filter's sum.
Kernel packing(const Int8Conv& c, const dnnl::engine& engine, const Desc& packed, size_t sums) {
  const Shape dims = packed.get_dims();
  Shape strides = row_major_strides(dims);
  if (c.form == "rows") strides = {1, c.out_channels, 1, 1};
  Kernel kernel{"", {c.operands[1]}, {{{int64_t(sums) + 4 * c.out_channels}, Type::s8}}};
  const dnnl::reorder::primitive_desc descriptor(engine, {dims, Type::s8, strides}, engine, packed,
                                                 primitive_attributes());
  const Primitive primitive(kernel, "reorder", descriptor, {DNNL_ARG_FROM, DNNL_ARG_TO});
  kernel.run = [=](const Call& call) {
    zero_bytes(call.out(0), sums);
    primitive.run(call, {call.in(0), call.out(0)});
    const int64_t count = c.operands[1].count() / c.out_channels,
                  step = c.form == "rows" ? c.out_channels : 1;
    parallel_for(c.out_channels, count, [&](int64_t out, int) {
      const int8_t* filter = call.in<int8_t>(0) + c.weight_at(out, 0, 0);
      int32_t sum = 0;
      for (int64_t i = 0; i < count; ++i) sum += filter[i * step];
      call.out<int32_t>(0)[sums / 4 + out] = sum;
    });
  };
  return kernel;
}

}  // namespace

std::optional<Kernel> onednn_int8_conv(const Int8Conv& c, const Problem& p) {
  const Sliding s = c.window.widened(2), whole = s.widened(3);
  Shape in = s.in, before = s.before, after, gaps;
  bool pads = false;
  for (size_t i = 0; i < s.rank(); ++i) {
    after.push_back(std::max<int64_t>(s.after(i), 0));
    gaps.push_back(s.kernel[i] > 1 ? s.dilation[i] - 1 : 0);
    pads |= c.zero && (before[i] || after[i]);
  }
  if (!is_allowed(c, p, pads)) return std::nullopt;
  for (size_t i = 0; i < s.rank() && pads; ++i)
    in[i] += std::exchange(before[i], 0) + std::exchange(after[i], 0);
  const auto dims = [](Shape leading, const Shape& spatial) {
    return leading.insert(leading.end(), spatial.begin(), spatial.end()), leading;
  };
  Shape filters = dims({c.out_channels / c.groups, c.in_channels / c.groups}, s.kernel);
  if (c.groups > 1) filters.insert(filters.begin(), c.groups);
  const Tag tag = s.rank() == 2 ? Tag::nhwc : Tag::ndhwc;
  const Desc x(dims({c.batch, c.in_channels}, in), Type::u8, tag),
      each({c.out_channels}, Type::f32, Tag::a);
  const Desc y(dims({c.batch, c.out_channels}, s.out), c.y.type(), tag);
  dnnl::primitive_attr attributes = primitive_attributes();
  attributes.set_scales_mask(DNNL_ARG_WEIGHTS, c.groups > 1 ? 3 : 1);
  attributes.set_post_ops(ending_of(c.ending));
  const dnnl::convolution_forward::primitive_desc descriptor(
      p.device.engine, dnnl::prop_kind::forward_inference, Algorithm::convolution_direct, x,
      {filters, Type::s8, Tag::any}, each, y, s.stride, gaps, before, after, attributes, true);
  if (!allowed(descriptor) || std::max(x.get_size(), y.get_size()) > INT32_MAX) return std::nullopt;
  const std::string name = descriptor.impl_info_str();
  if (name.ends_with("sse41") ||
      (name.starts_with("jit") && name.find("amx") != name.npos && c.taps == 1))
    return std::nullopt;

  const int64_t slots = round_up(c.out_channels, 64);
  const size_t sums = round_up(descriptor.weights_desc().get_size(), 64);
  Kernel kernel = c.kernel(slots);
  kernel.weight_transform =
      std::make_shared<const Kernel>(packing(c, p.device.engine, descriptor.weights_desc(), sums));
  const size_t padded = kernel.reserve<std::byte>(pads ? x.get_size() : 0);
  Primitive primitive(kernel, "convolution", descriptor,
                      {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS});
  primitive.add(DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, each);
  // On AMX, oneDNN's copy of the input is up to a window's rows shorter than what it reads.
  kernel.reserve<std::byte>(machine().amx * s.reach(s.rank() - 2) *
                            (in.back() + 2 * s.reach(s.rank() - 1) + 16) *
                            round_up(c.in_channels, 64));
  in.insert(in.begin(), 3 - in.size(), 1);
  kernel.run = [=](const Call& call) {
    float *gains = call.temporary(0), *biases = gains + slots;
    std::fill_n(gains, 2 * slots, 0.f);
    for (int64_t out = 0; out < c.out_channels; ++out) {
      gains[out] = call.in(2)[out] * c.gain;
      biases[out] = call.in(3)[out] * c.bias_gain + c.shift -
                    double(gains[out]) * c.zero * call.in<int32_t>(1)[sums / 4 + out];
    }
    uint8_t* const copy = call.temporary<uint8_t>(padded);
    parallel_for(pads * c.batch * in[0] * in[1], in[2] * c.in_channels / 4, [&](int64_t row, int) {
      const Box box{
          {row / in[1] % in[0] - whole.before[0], row % in[1] - whole.before[1], -whole.before[2]},
          {1, 1, in[2]}};
      gather(call.in<uint8_t>(0) + row / in[1] / in[0] * product(s.in) * c.in_channels, whole.in,
             c.in_channels, box, c.zero, copy + row * in[2] * c.in_channels);
    });
    if (c.ending.adds) copy_bytes(call.out(0), call.in(4), c.y.bytes());
    primitive.run(call,
                  {pads ? copy : call.in<uint8_t>(0), call.in(1), call.out(0), biases, gains});
  };
  return kernel;
}

}  // namespace kancil
