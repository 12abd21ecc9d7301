// The same values in another layout or precision.
#include "kernels/movement/movement.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

std::optional<Kernel> onednn(Device& device, const Layout& from, const Layout& to,
                             const Desc& source, const Desc& target) {
  if (source.is_zero() || target.is_zero()) return std::nullopt;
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
  if (from.gaps() || to.gaps()) return std::nullopt;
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

// oneDNN is quicker at turning single elements around, but may pass integers through float32.
bool prefers_ours(const Layout& from, const Layout& to) {
  if (from.type() == Type::s32 || 2 * from.count() <= kSerialWork) return true;
  return from.runs().back().step == to.runs().back().step;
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
  const bool can_copy = shared && from.type() == to.type();
  if (!(can_copy && prefers_ours(from, to)) && from.type() != Type::s32) {
    if (auto found = described(device, from, to)) return *found;
    if (auto found = shared ? refined(device, from, to, shared->runs) : std::nullopt) return *found;
  }
  if (can_copy) {
    // A part of a large tensor leaves the cache with the rest of it.
    kernel.run = copier(shared->runs, to.type(), outgrows_cache(to));
    return kernel;
  }
  // The two cut their axes differently, as grouped weights and activations do. So the copy stops
  // at a plain layout, where it changes type on its own if it must.
  const Layout plain(from.shape(), (from.plain() ? to : from).type());
  if (plain == from || plain == to) fail<Unsupported>("reorder: ", from.name(), " to ", to.name());
  const KernelPtr first = reorder(device, from, plain), second = reorder(device, plain, to);
  kernel.implementation = second->implementation;
  kernel.scratch = std::max(first->scratch, second->scratch);
  kernel.run = [=, middle = kernel.reserve<std::byte>(plain.bytes())](const Call& call) {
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
