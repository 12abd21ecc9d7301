#include "kernels/norm/norm.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

using Flags = dnnl::normalization_flags;

// Every rank is described as (N, C, positions, 1), which has the fast kernels.
Desc data(const Layout& x) {
  return x.desc_as({x.shape()[0], x.shape()[1], product(x.shape(), 2), 1});
}

auto forward_descriptor(const Problem& p, const Layout& x, dnnl::prop_kind kind, bool given) {
  const Flags flags =
      Flags::use_scale | Flags::use_shift | (given ? Flags::use_global_stats : Flags::none);
  return std::pair(dnnl::batch_normalization_forward::primitive_desc(p.device.engine, kind, data(x),
                                                                     data(x), p.op.number("eps"),
                                                                     flags, primitive_attributes()),
                   flags);
}

}  // namespace

Kernel onednn_batch_norm(const Problem& p, const Layout& x) {
  Kernel kernel{"", {}, {x}};
  const Primitive primitive(
      kernel, "batch_normalization",
      forward_descriptor(p, x, dnnl::prop_kind::forward_inference, true).first,
      {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_SHIFT, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE,
       DNNL_ARG_DST});
  kernel.run = [primitive](const Call& c) {
    primitive.run(c, {c.in(0), c.in(1), c.in(2), c.in(3), c.in(4), c.out(0)});
  };
  return kernel;
}

Kernel onednn_batch_norm_backward(const Problem& p, const Layout& x) {
  const auto [hint, flags] =
      forward_descriptor(p, x, dnnl::prop_kind::forward_training, p.op.flag("frozen"));
  const dnnl::batch_normalization_backward::primitive_desc descriptor(
      p.device.engine, dnnl::prop_kind::backward, data(x), data(x), data(x), p.op.number("eps"),
      flags, hint, primitive_attributes());
  Kernel kernel{"", p.inputs, p.op.outputs};
  kernel.inputs[0] = kernel.inputs[1] = kernel.outputs[0] = x;
  const Primitive primitive(
      kernel, "batch_normalization_backward", descriptor,
      {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_SCALE, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE,
       DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_SCALE, DNNL_ARG_DIFF_SHIFT});
  kernel.run = [primitive](const Call& c) {
    primitive.run(c, {c.in(0), c.in(1), c.in(2), c.in(3), c.in(4), c.out(0), c.out(1), c.out(2)});
  };
  return kernel;
}

}  // namespace kancil
