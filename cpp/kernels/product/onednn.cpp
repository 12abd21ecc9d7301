// Matrix products on oneDNN's primitives.
#include "kernels/allowlist.h"
#include "kernels/primitive.h"

namespace kancil {
namespace {

Desc matrices(int64_t count, int64_t rows, int64_t columns, Type type, bool transposed = false) {
  transposed &= rows > 1 && columns > 1;
  const int64_t row = transposed ? 1 : columns, column = transposed ? rows : 1;
  if (count == 1) return Desc({rows, columns}, type, Shape{row, column});
  return Desc({count, rows, columns}, type, Shape{rows * columns, row, column});
}

Kernel running(Kernel kernel, const char* kind, const dnnl::primitive_desc& descriptor) {
  const Primitive primitive(kernel, kind, descriptor,
                            {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST});
  kernel.run = [primitive, biased = kernel.inputs.size() == 3](const Call& call) {
    primitive.run(call, {call.in(0), call.in(1), biased ? call.in(2) : nullptr, call.out(0)});
  };
  return kernel;
}

// For constant weights, which oneDNN lays out as it likes.
std::optional<Kernel> packed_matmul(const Matmul& p) {
  const Device& device = p.problem.device;
  const Type type = device.compute_type;
  using Tag = dnnl::memory::format_tag;
  const dnnl::inner_product_forward::primitive_desc descriptor(
      device.engine, dnnl::prop_kind::forward_inference, Desc({p.m, p.k}, type, Tag::ab),
      Desc({p.n, p.k}, type, Tag::any), p.biased ? Desc({p.n}, Type::f32, Tag::a) : Desc(),
      Desc({p.m, p.n}, Type::f32, Tag::ab), primitive_attributes(), true);
  if (!allowed(descriptor)) return std::nullopt;
  const Desc b = descriptor.weights_desc();
  Kernel kernel = p.kernel("");
  kernel.inputs[1] = Layout(p.problem.shape(1), p.transposed_b ? b : b.permute_axes({1, 0}));
  return running(kernel, "inner_product", descriptor);
}

}  // namespace

std::optional<Kernel> onednn_matmul(const Matmul& p) {
  // Leading axes lie along the inner one only in a weight gradient.
  const bool scattered = p.problem.op.flag("folds") && (!p.transposed_a || p.transposed_b);
  if (!allowed(p) || scattered || p.problem.op.outputs.size() > 1) return std::nullopt;
  if (p.packs && !p.transposed_a)
    if (std::optional<Kernel> packed = packed_matmul(p)) return packed;
  const Device& device = p.problem.device;
  const Type type = device.compute_type;
  const int64_t count = product(p.batch);
  const Shape bias = count == 1 ? Shape{1, p.n} : Shape{1, 1, p.n};
  const dnnl::matmul::primitive_desc descriptor(
      device.engine, matrices(count, p.m, p.k, type, p.transposed_a),
      matrices(count, p.k, p.n, type, p.transposed_b),
      p.biased ? Desc(bias, Type::f32, row_major_strides(bias)) : Desc(),
      matrices(count, p.m, p.n, Type::f32), primitive_attributes(), true);
  if (!allowed(descriptor)) return std::nullopt;
  return running(p.kernel(""), "matmul", descriptor);
}

}  // namespace kancil
