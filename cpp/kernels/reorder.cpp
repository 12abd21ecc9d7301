// The same values in another layout or precision.
#include "kernels/primitive.h"

namespace kancil {
namespace {

Kernel make_reorder(Device& device, const Layout& from, const Layout& to) {
  Kernel kernel{"kancil:copy", {from}, {to}};
  if ((from == to && !to.gaps()) || from.count() == 0) {
    kernel.run = [bytes = to.bytes()](const Call& call) {
      copy_bytes(call.out(0), call.in(0), bytes);
    };
    return kernel;
  }
  // oneDNN writes out of bounds between layouts that pad different dims, so two padded ones go
  // through plain unless their descriptors agree on the padding.
  for (const Layout& guide : from.plain() ? std::vector{to, from} : std::vector{from, to}) {
    const Desc source = from.desc_as(guide.desc().get_dims());
    const Desc target = to.desc_as(guide.desc().get_dims());
    if (source.is_zero() || target.is_zero()) continue;
    if (from.padded() && to.padded() && source.get_padded_dims() != target.get_padded_dims())
      continue;
    const dnnl::reorder::primitive_desc descriptor(device.engine, source, device.engine, target,
                                                   primitive_attributes(), true);
    if (!descriptor) continue;
    const Primitive primitive(kernel, "reorder", descriptor, {DNNL_ARG_FROM, DNNL_ARG_TO});
    kernel.run = [primitive](const Call& call) { primitive.run(call, {call.in(0), call.out(0)}); };
    return kernel;
  }
  // The two block different dims, as grouped weights and activations do.
  if (from.plain() || to.plain()) fail<Unsupported>("reorder: ", from.name(), " to ", to.name());
  const Layout plain(from.shape(), from.type());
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
