#include "kernels/conv/conv.h"

namespace kancil {
namespace {

using Form = Kernel::Form;

// With the passes over memory that the offer would bring about.
double whole_cost(const Conv& c, const Offer& offer) {
  const auto reorder = [&](const Layout& layout, Format around) {
    // Images come plain, and some kernels read them so.
    const bool free = layout.is(around) || (layout.plain() && layout == c.problem.inputs[0]);
    return free ? 0 : machine().reorder_cost(layout.count());
  };
  const double passes = !c.problem.epilogue || offer.epilogue == Form::compiled ? 0
                        : offer.epilogue == Form::interpreted                   ? 0.25
                                                                                : 1;
  return offer.cost + reorder(offer.x, c.x_format) + reorder(offer.y, c.y_format) +
         passes * machine().reorder_cost(product(c.problem.result()));
}

bool insists_on_onednn(const Problem& p) { return p.device.onednn_only || p.op.flag("onednn"); }

// The choice depends only on the problem and the machine, never on timing.
Offer cheapest(const Conv& c) {
  std::optional<Offer> library = c.problem.op.flag("own") ? std::nullopt : onednn_conv(c);
  if (insists_on_onednn(c.problem)) return library ? *library : general_conv(c);
  if (c.device.forced_winograd > 0)
    if (const std::optional<Offer> forced = winograd_conv(c)) return *forced;
  Offer best = general_conv(c);
  for (const auto& offer : {library, winograd_conv(c), pointwise_conv(c), patches_conv(c),
                            first_layer_conv(c), depthwise_conv(c), depthwise_3x3_conv(c)})
    if (offer && whole_cost(c, *offer) < whole_cost(c, best)) best = *offer;
  return best;
}

template <Direction kDirection>
Kernel choose(const Problem& p) {
  if (kDirection == Direction::forward && p.op.flag("sliced") && !insists_on_onednn(p)) {
    const Problem bare{p.device, p.op, p.inputs};
    const Conv link(bare, kDirection);
    if (const std::optional<Offer> own = depthwise_conv(link))
      if (Kernel kernel = own->make(); kernel.slices) return kernel;
  }
  const Conv conv(p, kDirection);
  return cheapest(conv).make();
}

// Where oneDNN's two kernels are the faster, they stay so only while their tensors are in cache.
Kernel both_gradients(const Problem& p) {
  const Conv conv(p, Direction::data);
  const std::optional<Offer> own = depthwise_conv(conv);
  if (!own || insists_on_onednn(p)) return declined();
  const Kernel kernel = depthwise_gradients(conv);
  const bool pays = (p.op.flag("sliced") && kernel.slices) || product(conv.x) >= 1 << 22 ||
                    whole_cost(conv, *own) <= whole_cost(conv, cheapest(conv));
  return pays ? kernel : declined();
}

const Family kBoth("conv_backward", Family::kAll, both_gradients);
const Family kForward("conv", 1, choose<Direction::forward>, Family::kStrides);
const Family kData("conv_backward_data", 1, choose<Direction::data>, Family::kStrides);
const Family kWeights("conv_backward_weights", 2, choose<Direction::weights>);

// The layout that the result's reader wishes, or else that of a term which is added to it.
Layout wished(const Problem& p) {
  if (p.op.outputs[0].plain() && p.epilogue)
    for (const Layout& operand : p.epilogue->operands)
      if (operand.shape() == p.result()) return operand;
  return p.op.outputs[0];
}

}  // namespace

Conv::Conv(const Problem& p, Direction direction)
    : problem(p),
      device(p.device),
      direction(direction),
      x(direction == Direction::data ? p.result() : p.shape(0)),
      w(direction == Direction::weights ? p.result() : p.shape(1)),
      y(direction == Direction::forward ? p.result() : p.shape(direction == Direction::weights)),
      batch(x[0]),
      groups(p.op.number("groups")),
      in_channels(x[1]),
      out_channels(y[1]),
      window{{x.begin() + 2, x.end()}, {y.begin() + 2, y.end()},  {w.begin() + 2, w.end()},
             p.op.integers("stride"),  p.op.integers("dilation"), p.op.integers("pad_begin")},
      biased(direction == Direction::forward && p.inputs.size() == 3),
      inference(direction == Direction::forward && p.op.flag("inference")) {
  for (size_t i = 0; i < window.rank(); ++i)
    if (window.kernel[i] == 1) window.dilation[i] = 1;
  const auto format = [&](const Layout& around) {
    return around.compact().is(Format::channels_last) ? Format::channels_last
                                                      : native_format(around.shape());
  };
  x_format = format(direction != Direction::data ? p.inputs[0]
                    : p.inputs.size() == 3       ? p.inputs[2]
                                                 : wished(p));
  y_format = format(direction == Direction::forward ? wished(p)
                                                    : p.inputs[direction == Direction::weights]);
}

Format Conv::native_format(const Shape& shape) const {
  if (prefers_channels_last()) return Format::channels_last;
  const Format format = device.preferred(shape);
  return format == Format::blocked8 && machine().lanes == 16 ? Format::blocked16 : format;
}

// Ours was timed as level going forward on AVX2, and otherwise as a little ahead.
double Conv::product_cost() const {
  return machine().isa != simd::Isa::avx512 && direction == Direction::forward ? 1.11 : 1.05;
}

Form Conv::own_form() const {
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(problem);
  return simple && simple->only_clips() ? Form::compiled : Form::interpreted;
}

Kernel Conv::kernel(std::string implementation, const Layout& x, const Layout& w,
                    const Layout& y) const {
  Kernel kernel{std::move(implementation), {x, w}, {y}};
  if (direction == Direction::data) kernel = {kernel.implementation, {y, w}, {x}};
  if (direction == Direction::weights) kernel = {kernel.implementation, {x, y}, {w}};
  if (biased) kernel.inputs.emplace_back(Shape{out_channels});
  kernel.flops = 2.0 * y.count() * product(w.shape(), 1);
  return kernel;
}

Finish::Finish(const Conv& c, Kernel& kernel, bool interprets) {
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(c.problem);
  if (simple && simple->only_clips() && simple->take(kernel)) {
    addend_input = simple->addend, low = simple->low(), high = simple->high();
    if (addend_input) kernel.may_overwrite = {{0, *addend_input}};
  } else if (interprets) {
    interpreted = Epilogue::take(c.problem, kernel);
  }
}

Layout packed_weights(const Shape& w, size_t tap_axes, bool paired) {
  using Tag = dnnl::memory::format_tag;
  const size_t first_tap = w.size() - tap_axes;
  const Shape dims = {w[0], product(w, 1, first_tap), product(w, first_tap)};
  if (paired) return {w, Desc(dims, Type::bf16, Tag::AcB16a2b)};
  const int64_t lanes = machine().lanes;
  return {w, Desc(dims, Type::f32,
                  lanes == 16  ? Tag::Acb16a
                  : lanes == 8 ? Tag::Acb8a
                               : Tag::Acb4a)};
}

}  // namespace kancil
