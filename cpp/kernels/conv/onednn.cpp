// Convolution on oneDNN's primitives.
#include <cmath>
#include <utility>

#include "kernels/allowlist.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

using Tag = dnnl::memory::format_tag;
using Algorithm = dnnl::algorithm;

dnnl::post_ops sum(const SimpleEpilogue& e) {
  dnnl::post_ops chain;
  if (e.addend) chain.append_sum();
  return chain;
}

bool append_activation(const SimpleEpilogue& e, dnnl::post_ops& chain) {
  const bool relu = e.a == 0 && std::isinf(e.b);
  const std::map<std::string, std::tuple<Algorithm, float, float>> known = {
      {"clip", {relu ? Algorithm::eltwise_relu : Algorithm::eltwise_clip, e.a, relu ? 0 : e.b}},
      {"leakyrelu", {Algorithm::eltwise_relu, e.a, 0}},
      {"elu", {Algorithm::eltwise_elu, e.a, 0}},
      {"sigmoid", {Algorithm::eltwise_logistic, 0, 0}},
      {"tanh", {Algorithm::eltwise_tanh, 0, 0}},
      {"swish", {Algorithm::eltwise_swish, 1, 0}},
      {"hardswish", {Algorithm::eltwise_hardswish, 1 / 6.f, 0.5f}},
      {"mish", {Algorithm::eltwise_mish, 0, 0}},
      {"gelu", {Algorithm::eltwise_gelu_erf, 0, 0}}};
  // With no slope oneDNN takes a maximum, so minus infinity would not give NaN.
  if (!known.contains(e.function) || (e.function == "leakyrelu" && e.a == 0)) return false;
  const auto [algorithm, alpha, beta] = known.at(e.function);
  chain.append_eltwise(algorithm, alpha, beta);
  return true;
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
                          (machine().isa == simd::Isa::avx2 && c.window.out.back() >= 14);
    if (keeps_up && product(c.window.stride) > 1 && c.device.compute_type == Type::f32)
      return {c.native_format(c.x), {}, Format::channels_last};
    // The allowlist may refuse its own choice for such a width.
    if (c.window.in.back() % c.window.stride.back())
      return {{}, Format::channels_last, c.native_format(c.x)};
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

std::optional<Candidate> first_allowed(const Conv& c, const dnnl::post_ops& chain) {
  for (std::optional<Format> format : formats(c))
    if (auto found = describe(c, format, chain))
      if (allowed(c, found->descriptor, found->x, found->w, found->y,
                  chain.len() > 0 && chain.kind(0) == dnnl::primitive::kind::sum))
        return found;
  return std::nullopt;
}

// On AMX, oneDNN's copy of the input is up to a window's rows shorter than what it reads.
size_t spare_scratch(const Conv& c) {
  if (!c.suits_amx()) return 0;
  const Sliding s = c.window.widened(2);
  const int64_t width = s.in.back() + 2 * s.reach(s.rank() - 1) + 16;
  return s.reach(s.rank() - 2) * width * round_up(std::max(c.in_channels, c.out_channels), 32) * 2;
}

// The convolution and its sum. Its function returns whether it met or made a NaN.
auto prepared(const Conv& c, const Candidate& candidate, std::optional<size_t> addend,
              Kernel& kernel) {
  const std::vector<int> arguments[] = {
      {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS},
      {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC},
      {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}};
  const Primitive primitive(kernel, "convolution", candidate.descriptor,
                            arguments[static_cast<int>(c.direction)]);
  kernel.reserve<std::byte>(spare_scratch(c));
  return [primitive, biased = c.biased, addend, y = candidate.y](const Call& call) {
    if (addend) copy_bytes(call.out(0), call.in(*addend), y.bytes());
    return primitive.run(call,
                         {call.in(0), call.in(1), call.out(0), biased ? call.in(2) : nullptr});
  };
}

// What oneDNN takes of the epilogue: all of it or none, and only in inference.
struct Fusing {
  Candidate summed;  // without the activation
  std::optional<Candidate> activated;
  SimpleEpilogue epilogue;
};

std::optional<Fusing> fusing(const Conv& c) {
  const std::optional<SimpleEpilogue> e = SimpleEpilogue::of(c.problem);
  if (!e || !c.inference || (e->wide_addend && c.half())) return std::nullopt;
  dnnl::post_ops chain = sum(*e);
  const std::optional<Candidate> summed = first_allowed(c, chain);
  if (!summed) return std::nullopt;
  if (e->function.empty()) return Fusing{*summed, {}, *e};
  if (!append_activation(*e, chain) || !WholeTeam::available()) return std::nullopt;
  const std::optional<Candidate> all = first_allowed(c, chain);
  if (!all || all->x != summed->x || all->w != summed->w || all->y != summed->y)
    return std::nullopt;
  return Fusing{*summed, all, *e};
}

Kernel make(const Conv& c, const Candidate& bare) {
  Kernel kernel = c.kernel("", bare.x, bare.w, bare.y);
  kernel.run = prepared(c, bare, {}, kernel);
  return kernel;
}

// oneDNN's activations lose NaN, and make it of some infinities. Either raises the CPU's flag for
// an invalid operation, so they are a shortcut, and Kancil's own activation stands behind them.
Kernel make(const Conv& c, const Fusing& f) {
  const SimpleEpilogue& e = f.epilogue;
  Kernel kernel = c.kernel("", f.summed.x, f.summed.w, f.summed.y);
  e.take(kernel);
  if (e.addend) kernel.may_overwrite = {{0, *e.addend}};
  kernel.run = prepared(c, f.summed, e.addend, kernel);
  if (!f.activated) return kernel;
  using Numbers = std::vector<double>;
  const Request op("unary", {{"function", e.function}, {"a", Numbers{e.a}}, {"b", Numbers{e.b}}},
                   {Layout(c.y)});
  const KernelPtr activation = prepare(c.device, op, {f.summed.y});
  // The two ways never run together, so they share their scratch memory.
  const size_t scratch = std::exchange(kernel.scratch, 0);
  kernel.run = [activation, convolution = kernel.run,
                shortcut = prepared(c, *f.activated, e.addend, kernel)](const Call& call) {
    if (call.spoiled) {
      *call.spoiled |= shortcut(call);
      return;
    }
    convolution(call);
    activation->run({call.outputs, call.outputs, nullptr, call.stream});
  };
  kernel.scratch = std::max(kernel.scratch, scratch);
  return kernel;
}

// It computes on whole vectors of the result's channels, and on the padded channels of its
// operands.
double cost(const Conv& c, const Candidate& found) {
  const Machine& m = machine();
  const Sliding& s = c.window;
  if (c.depthwise() &&
      std::string(found.descriptor.impl_info_str()).find("dw") != std::string::npos) {
    // On AVX-512, its dedicated kernels keep the cases in which they were timed as the faster.
    const bool ahead = m.isa == simd::Isa::avx512 && (c.inference || product(s.kernel) <= 9);
    return depthwise_cost(c, ahead ? 1 : 1.5);
  }
  const int64_t in = c.in_channels / c.groups, out = c.out_channels / c.groups;
  const bool data = c.direction == Direction::data;
  const Layout& operand = data ? found.y : found.x;
  const double weights = 1.0 * operand.stored() / operand.count() * c.groups *
                         (data ? round_up(in, m.lanes) * out : in * round_up(out, m.lanes));
  // It skips taps in the padding, but loses as much to short rows, unless they are dilated.
  const double taps = product(s.kernel), positions = c.batch * product(s.out);
  const double uses = product(s.dilation) > 1 ? c.batch * s.taps_inside() : positions * taps;
  // Windows with a stride were timed as slower, and most of all where they do not overlap.
  const bool strided = taps > 1 && in >= m.lanes && product(s.stride) > 1;
  const bool patches = s.kernel == s.stride && c.direction == Direction::forward;
  // Starting a 1x1 kernel takes as long as many that squeeze and excite do, and all threads wait.
  const double start = taps == 1 ? 2.5e5 * std::max(c.device.threads, 2) : 0;
  return start + weights * (strided ? 1.3 + 0.3 * patches : 1.1) *
                     std::max(uses, taps * kWeightFetch) / (c.half() ? m.bf16_speed : 1);
}

}  // namespace

std::optional<Offer> onednn_conv(const Conv& c) {
  if (!allowed(c)) return std::nullopt;
  if (const std::optional<Fusing> fused = fusing(c)) {
    // On AVX2 its curves, such as swish, were timed as slower than ours are when interpreted.
    const bool slow = machine().isa == simd::Isa::avx2 && !fused->epilogue.only_clips();
    return Offer{cost(c, fused->summed) + slow * machine().reorder_cost(product(c.y)),
                 fused->summed.x, fused->summed.y, Kernel::Form::compiled,
                 [=, &c] { return make(c, *fused); }};
  }
  const std::optional<Candidate> bare = first_allowed(c, {});
  if (!bare) return std::nullopt;
  return Offer{cost(c, *bare), bare->x, bare->y, Kernel::Form::left_out,
               [=, &c] { return make(c, *bare); }};
}

}  // namespace kancil
