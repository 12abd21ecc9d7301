#include "kernels/movement/movement.h"

namespace kancil {
namespace {

bool has_axis(const Request& op) { return op.name == "concat" || op.name == "split"; }

std::vector<Window> windows(const Request& op, const Shape& whole,
                            const std::vector<Shape>& parts) {
  const Shape steps = row_major_strides(whole);
  if (op.name == "reshape") return {Window::strided({product(whole)}, {1})};
  if (op.name == "transpose") {
    Shape turned;
    for (int64_t axis : op.integers("order")) turned.push_back(steps[axis]);
    return {Window::strided(parts[0], turned)};
  }
  if (!has_axis(op))
    return {Window::strided(parts[0], op.integers("strides"), op.number("offset"))};
  const size_t axis = op.number("axis");
  std::vector<Window> all;
  int64_t start = 0;
  for (const Shape& part : parts) {
    all.push_back(product(part) ? Window::strided(part, steps, start * steps[axis]) : Window{});
    start += part[axis];
  }
  return all;
}

// The windows on the whole's memory, if all have one.
std::optional<std::vector<Window>> placed(const Request& op, const Layout& whole,
                                          const std::vector<Shape>& parts) {
  std::vector<Window> all = windows(op, whole.shape(), parts);
  for (Window& window : all) {
    const std::optional<Window> found = window.through(whole);
    if (!found || found->runs.size() > DNNL_MAX_NDIMS) return std::nullopt;
    window = *found;
  }
  return all;
}

// Each part must have a common refinement with its place, as it has in the same Format.
template <bool kJoins>
Kernel moving(const Layout& whole, const std::vector<Layout>& parts,
              const std::vector<Window>& places) {
  std::vector<Move> moves;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].count() == 0) continue;
    const Window in = Window{places[i].runs}.inverse().through(parts[i]).value();
    moves.push_back(kJoins ? Move{in.runs, 0, places[i].offset, i, 0}
                           : Move{in.inverse().runs, places[i].offset, 0, 0, i});
  }
  Kernel kernel{"kancil:copy", {whole}, parts, copier(moves, whole.type(), outgrows_cache(whole))};
  if (kJoins) std::swap(kernel.inputs, kernel.outputs);
  return kernel;
}

std::vector<Shape> shapes(const std::vector<Layout>& layouts) {
  std::vector<Shape> all;
  for (const Layout& layout : layouts) all.push_back(layout.shape());
  return all;
}

// The first Format that one of the tensors has, if no block would straddle two parts.
Format shared_format(const std::vector<Layout>& given, const std::vector<Layout>& parts,
                     size_t axis) {
  for (const Layout& layout : given) {
    const Format format = layout.format().value_or(Format::plain);
    if (format == Format::plain) continue;
    if (axis != 1 || format == Format::channels_last) return format;
    const int64_t lanes = planes(layout.shape(), format).lanes;
    const auto whole = [&](const Layout& part) { return part.shape()[1] % lanes == 0; };
    return std::all_of(parts.begin(), parts.end() - 1, whole) ? format : Format::channels_last;
  }
  return Format::plain;
}

// All in one Format. Its padding is moved as if it were channels.
template <bool kJoins>
Kernel join_or_split(const Problem& p) {
  std::vector<Layout> parts = kJoins ? p.inputs : p.op.outputs, filled;
  const Format format = shared_format(p.inputs, parts, p.op.number("axis"));
  const auto narrow = [](const Layout& x) { return x.type() == Type::bf16; };
  const Type type = std::ranges::all_of(p.inputs, narrow) ? Type::bf16 : p.op.outputs[0].type();
  const auto with_padding = [&](Shape shape) {
    if (format == Format::blocked8 || format == Format::blocked16)
      shape[1] = round_up(shape[1], planes(shape, format).lanes);
    return Layout(shape, type, format);
  };
  for (Layout& part : parts) {
    part = Layout(part.shape(), type, format);
    filled.push_back(with_padding(part.shape()));
  }
  const Shape& shape = kJoins ? p.result() : p.shape(0);
  const Layout whole = with_padding(shape);
  Kernel kernel = moving<kJoins>(whole, filled, placed(p.op, whole, shapes(filled)).value());
  kernel.inputs = {Layout(shape, type, format)}, kernel.outputs = parts;
  if (kJoins) std::swap(kernel.inputs, kernel.outputs);
  return kernel;
}

// A transposition or a slice. It moves nothing if it leaves all the elements in a Format.
Kernel pick(const Problem& p) {
  const Layout& x = p.inputs[0];
  if (std::optional<Kernel> kernel = shuffle(p.op, x)) return *kernel;
  const Layout plain(x.shape(), x.type());
  const Layout unblocked = x.format() ? Layout(x.shape(), x.type(), Format::channels_last) : plain;
  for (const Layout& whole : {x, unblocked, plain}) {
    const auto places = placed(p.op, whole, {p.result()});
    if (!places) continue;
    const Window& place = places->at(0);
    if (!place.ascends()) return moving<false>(whole, {Layout(p.result(), x.type())}, *places);
    const Layout view = Layout::of_runs(p.result(), x.type(), place.runs), part = settled(view);
    if (part == view && part.count() == x.count()) return {"kancil:view", {whole}, {part}};
    Kernel kernel = *reorder(p.device, view, part);
    kernel.inputs = {whole};
    kernel.run = [copy = kernel.run, at = place.offset * size_of(x.type())](const Call& call) {
      void* first = static_cast<std::byte*>(call.inputs[0]) + at;
      copy({&first, call.outputs, call.scratch, call.stream});
    };
    return kernel;
  }
  fail(p.op.name, ": no window on a plain tensor");
}

// A slice's gradient.
Kernel scatter(const Problem& p) {
  const Layout& whole = p.op.outputs[0];
  Kernel kernel = moving<true>(whole, p.inputs, windows(p.op, whole.shape(), {p.shape(0)}));
  kernel.run = [copy = kernel.run, bytes = whole.bytes()](const Call& call) {
    zero_bytes(call.out(0), bytes);
    copy(call);
  };
  return kernel;
}

// A layout other than plain survives if the batch and channel axes do, or if a blocked channel
// axis is only split.
Kernel reshape(const Problem& p) {
  const Layout& x = p.inputs[0];
  const Shape &from = x.shape(), &to = p.result();
  const bool same_channels =
      x.format() && from.size() > 2 && to.size() > 2 && from[0] == to[0] && from[1] == to[1];
  if (from == to || same_channels || blocked_origin(x, to))
    return {"kancil:view", {x}, {Layout(to, x.desc())}};
  return {"kancil:view", {Layout(from, x.type())}, {Layout(to, x.type())}};
}

const Family kReshape("reshape", 1, reshape), kTranspose("transpose", 1, pick);
const Family kGather("strided_gather", 1, pick), kScatter("strided_scatter", 0, scatter);
const Family kConcat("concat", Family::kAll, join_or_split<true>, Family::kEmpty);
const Family kSplit("split", 1, join_or_split<false>);

}  // namespace

std::optional<std::vector<View>> views(const Request& op, const Layout& whole,
                                       const std::vector<Shape>& parts) {
  const auto places = placed(op, whole, parts);
  if (!places || !std::ranges::all_of(*places, &Window::ascends) || shuffle(op, whole))
    return std::nullopt;
  std::vector<View> all;
  for (size_t i = 0; i < parts.size(); ++i)
    all.emplace_back(Layout::of_runs(parts[i], whole.type(), (*places)[i].runs),
                     (*places)[i].offset * size_of(whole.type()));
  return all;
}

std::optional<Layout> viewed(const Request& op, const Shape& whole, const Layout& part) {
  if (part.count() != product(whole) || part.count() == 0) return std::nullopt;
  const Window window = windows(op, whole, {part.shape()})[0];
  const auto back = window.ascends() ? window.inverse().through(part) : std::nullopt;
  if (!back || back->runs.size() > DNNL_MAX_NDIMS) return std::nullopt;
  return Layout::of_runs(whole, part.type(), back->runs);
}

Layout settled(const Layout& view) {
  if (view.type() == Type::s32) return {view.shape(), view.type()};
  return blocked_origin(view, view.shape()) ? view : unpacked(view.compact());
}

}  // namespace kancil
