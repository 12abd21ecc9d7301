#include "kernels/conv/conv.h"

#include "kernels/epilogue.h"

namespace kancil {
namespace {

// oneDNN's time, in that of one multiply-add on one channel: it computes on whole vectors of the
// result's channels, and on the padded channels of its operands.
double library_cost(const Conv& c, const Kernel& kernel) {
  const int64_t vector = machine().lanes;
  const int64_t in = c.in_channels / c.groups, out = c.out_channels / c.groups;
  const bool data = c.direction == Direction::data;
  const Layout& operand = kernel.inputs[0];
  const double padding = 1.0 * operand.stored() / operand.count();
  const double filters =
      padding * c.groups * (data ? round_up(in, vector) * out : in * round_up(out, vector));
  // Not bf16_speed: the general kernel stores float32, so winning more often would cost memory.
  const double speed = c.device.compute_type == Type::bf16 ? 1.6 : 0.8;
  return c.batch * c.window.taps_inside() * filters / speed;
}

bool insists_on_onednn(const Problem& p) { return p.device.onednn_only || p.op.flag("onednn"); }

// The choice depends only on the problem and the machine, never on timing.
std::optional<Kernel> cheapest(const Conv& conv, bool insist) {
  if (!insist && !conv.activation.empty() && conv.activation != "clip") {
    Conv bare = conv;
    bare.activation.clear();
    if (winograd_conv(bare)) return std::nullopt;
  }
  if (!insist)
    for (auto make : {winograd_conv, direct_conv, widened_conv})
      if (std::optional<Kernel> own = make(conv)) return *own;
  if (conv.fused() && !conv.inference) return std::nullopt;
  const std::optional<Kernel> library = onednn_conv(conv);
  if (library && (insist || conv.fused())) return *library;
  if (conv.fused()) return std::nullopt;
  if (conv.depthwise()) {
    // oneDNN's depthwise kernels are the faster ones where they reuse each load for few taps.
    const bool dedicated = library && library->implementation.find("dw") != std::string::npos;
    if (dedicated && (conv.inference || product(conv.window.kernel) <= 9)) return *library;
    if (std::optional<Kernel> own = depthwise_conv(conv)) return *own;
  }
  const double reorders =
      2.0 * machine().lanes * (product(conv.x) + product(conv.w) + product(conv.y));
  if (library && 0.9 * library_cost(conv, *library) < general_conv_cost(conv) + reorders)
    return *library;
  return general_conv(conv);
}

template <Direction kDirection>
Kernel choose(const Problem& p) {
  const Conv conv(p, kDirection);
  const bool insist = insists_on_onednn(p);
  if (kDirection == Direction::forward && p.op.flag("sliced") && !insist)
    if (std::optional<Kernel> own = depthwise_conv(conv); own && own->slices) return *own;
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(p);
  if (simple && (kDirection == Direction::forward || simple->function.empty())) {
    Conv fused = conv;
    fused.adds = bool(simple->addend), fused.activation = simple->function;
    fused.a = simple->a, fused.b = simple->b;
    if (std::optional<Kernel> kernel = cheapest(fused, insist)) {
      if (fused.adds) kernel->inputs.pop_back();
      if (simple->take(*kernel)) return *kernel;
    }
  }
  return *cheapest(conv, insist);
}

// With few taps, oneDNN's two kernels are the faster while their tensors stay in cache.
Kernel both_gradients(const Problem& p) {
  const Conv conv(p, Direction::data);
  const bool pays = product(conv.window.kernel) > 9 || product(conv.x) >= 1 << 22;
  if (!insists_on_onednn(p))
    if (std::optional<Kernel> own = depthwise_gradients(conv))
      if (pays || (p.op.flag("sliced") && own->slices)) return *own;
  return declined();
}

const Family kBoth("conv_backward", 0, both_gradients);
const Family kForward("conv", 0, choose<Direction::forward>);
const Family kData("conv_backward_data", 0, choose<Direction::data>);
const Family kWeights("conv_backward_weights", 0, choose<Direction::weights>);

}  // namespace

Conv::Conv(const Problem& p, Direction direction)
    : device(p.device),
      direction(direction),
      x(direction == Direction::data ? p.result() : p.shape(0)),
      w(direction == Direction::weights ? p.result() : p.shape(1)),
      y(direction == Direction::forward ? p.result() : p.shape(direction == Direction::weights)),
      batch(x[0]),
      groups(p.op.number("groups")),
      in_channels(x[1]),
      out_channels(y[1]),
      window{{x.begin() + 2, x.end()}, {y.begin() + 2, y.end()},  {w.begin() + 2, w.end()},
             p.op.integers("stride"),  p.op.integers("dilation"), p.op.integers("pad_begin")} {
  for (size_t i = 0; i < window.rank(); ++i)
    if (window.kernel[i] == 1) window.dilation[i] = 1;
  if (direction != Direction::forward) return;
  inference = p.op.flag("inference");
  biased = p.inputs.size() == 3;
}

// oneDNN lays out inference channels-last, but on AVX2 its blocked kernels are the faster ones.
bool Conv::prefers_channels_last() const { return inference && simd::isa() == simd::Isa::avx512; }

Format Conv::own_format() const {
  if (prefers_channels_last()) return Format::channels_last;
  const Format format = device.preferred(x);
  const bool half_vectors = format == Format::blocked8 && simd::isa() == simd::Isa::avx512;
  return half_vectors ? Format::blocked16 : format;
}

Kernel Conv::kernel(std::string implementation, const Layout& x, const Layout& w,
                    const Layout& y) const {
  Kernel kernel{std::move(implementation), {x, w}, {y}};
  if (direction == Direction::data) kernel = {kernel.implementation, {y, w}, {x}};
  if (direction == Direction::weights) kernel = {kernel.implementation, {x, y}, {w}};
  if (biased) kernel.inputs.emplace_back(Shape{out_channels});
  if (adds) {
    kernel.may_overwrite = {{0, kernel.inputs.size()}};
    kernel.inputs.push_back(kernel.outputs[0]);
  }
  kernel.flops = 2.0 * y.count() * product(w.shape(), 1);
  return kernel;
}

}  // namespace kancil
