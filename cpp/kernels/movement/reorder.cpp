// The same values in another layout or precision.
#include "kernels/movement/movement.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

std::optional<Kernel> onednn(Device& device, const Layout& from, const Layout& to,
                             const Desc& source, const Desc& target) {
  if (!source || !target || source.is_zero() || target.is_zero()) return std::nullopt;
  const dnnl::reorder::primitive_desc descriptor(device.engine, source, device.engine, target,
                                                 primitive_attributes(), true);
  if (!descriptor) return std::nullopt;
  Kernel kernel{"", {from}, {to}};
  const Primitive primitive(kernel, "reorder", descriptor, {DNNL_ARG_FROM, DNNL_ARG_TO});
  kernel.run = [primitive](const Call& call) { primitive.run(call, {call.in(0), call.out(0)}); };
  return kernel;
}

// With the layouts' own descriptors, for which oneDNN has kernels by name.
std::optional<Kernel> described(Device& device, const Layout& from, const Layout& to) {
  for (const Layout& guide : from.plain() ? std::vector{to, from} : std::vector{from, to}) {
    const Desc source = from.desc_as(guide.desc().get_dims());
    const Desc target = to.desc_as(guide.desc().get_dims());
    // oneDNN writes out of bounds between layouts that pad different dims.
    if (from.padded() && to.padded() && source && target &&
        source.get_padded_dims() != target.get_padded_dims())
      continue;
    if (auto kernel = onednn(device, from, to, source, target)) return kernel;
  }
  return std::nullopt;
}

// With an axis for each run that the two layouts share.
std::optional<Kernel> refined(Device& device, const Layout& from, const Layout& to,
                              const std::vector<Run>& runs) {
  if (runs.size() > DNNL_MAX_NDIMS) return std::nullopt;
  Shape dims, sources, targets;
  for (const Run& run : runs)
    dims.push_back(run.extent), sources.push_back(run.stride), targets.push_back(run.step);
  return onednn(device, from, to, Desc(dims, from.type(), sources, true),
                Desc(dims, to.type(), targets, true));
}

// Between a padded Format and strides: the whole blocks, and then the last.
std::vector<Move> block_moves(const Layout& padded, const Layout& other, bool fills) {
  const std::optional<Format> format = padded.format();
  const std::optional<Shape> strides = other.strides();
  if (!format || !strides) return {};
  const Shape &shape = padded.shape(), &s = *strides;
  const auto [batch, blocks, positions, lanes] = planes(shape, *format);
  const int64_t plane = positions * lanes, whole = blocks - 1;
  Window all{{{s[0], blocks * plane, batch}}};
  for (size_t i = 2; i < shape.size(); ++i)
    if (shape[i] > 1) all.runs.push_back({s[i], product(shape, i + 1) * lanes, shape[i]});
  Window last = all;
  all.runs.insert(all.runs.end(), {{lanes * s[1], plane, whole}, {s[1], 1, lanes}});
  last.runs.push_back({s[1], 1, shape[1] % lanes});
  const int64_t there = whole * lanes * s[1], here = whole * plane;
  std::vector<Move> moves = {fills ? Move{last.runs, there, here}
                                   : Move{last.inverse().runs, here, there}};
  if (whole) moves.push_back({(fills ? all : all.inverse()).runs});
  return moves;
}

// Ours is quicker for rows, and for turning float32 matrices around. oneDNN is for short axes.
bool prefers_ours(const Layout& from, const std::vector<Run>& runs) {
  if (from.count() <= kSerialWork / 2) return true;
  const Run &read = *std::ranges::min_element(runs, {}, &Run::stride),
            &written = *std::ranges::min_element(runs, {}, &Run::step);
  if (&read == &written) return read.extent >= 8;
  return from.type() == Type::f32 && std::min(read.extent, written.extent) > 16;
}

Kernel make_reorder(Device& device, const Layout& from, const Layout& to) {
  Kernel kernel{"kancil:copy", {from}, {to}};
  if ((from == to && !to.gaps()) || from.count() == 0) {
    kernel.run = [bytes = to.bytes()](const Call& call) {
      copy_bytes(call.out(0), call.in(0), bytes);
    };
    return kernel;
  }
  const auto shared = to.padded() ? std::nullopt : Window{to.runs()}.inverse().through(from);
  std::vector<Move> moves;
  if (from.type() == to.type() && !is_byte(to.type()))
    moves = shared          ? std::vector<Move>{{shared->runs}}
            : to.padded()   ? block_moves(to, from, true)
            : from.padded() ? block_moves(from, to, false)
                            : moves;
  // oneDNN may pass integers through float32, and some of its kernels overlook gaps.
  const bool allowed = from.type() != Type::s32 && !from.gaps() && !to.gaps();
  if (allowed && (moves.empty() || !prefers_ours(from, moves.back().runs))) {
    if (auto found = described(device, from, to)) return *found;
    if (auto found = shared ? refined(device, from, to, shared->runs) : std::nullopt) return *found;
  }
  if (!moves.empty()) {
    kernel.run = [to, copy = copier(moves, to.type(), outgrows_cache(to))](const Call& call) {
      copy(call);
      to.clear_padding(call.out(0));
    };
    return kernel;
  }
  // The two cut their axes differently, as grouped weights and activations do, or a view changes
  // type. So the copy stops on its way.
  const Layout stop = from.gaps() ? from.compact()
                      : to.gaps() ? to.compact()
                                  : Layout(from.shape(), (from.plain() ? to : from).type());
  if (stop == from || stop == to) fail<Unsupported>("reorder: ", from.name(), " to ", to.name());
  const KernelPtr first = reorder(device, from, stop), second = reorder(device, stop, to);
  kernel.implementation = second->implementation;
  kernel.scratch = std::max(first->scratch, second->scratch);
  kernel.run = [=, middle = kernel.reserve<std::byte>(stop.bytes())](const Call& call) {
    void* between = call.scratch + middle;
    first->run({call.inputs, &between, call.scratch, call.stream});
    second->run({&between, call.outputs, call.scratch, call.stream});
  };
  return kernel;
}

}  // namespace

KernelPtr reorder(Device& device, const Layout& from, const Layout& to) {
  return device.cache.get("reorder" + from.key() + to.key(),
                          [&] { return make_reorder(device, from, to); });
}

}  // namespace kancil
