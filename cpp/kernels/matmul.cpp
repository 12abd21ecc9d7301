// Matrix products, with either side transposed, broadcast batch axes and a bias along the rows.
#include "kernels/primitive.h"

namespace kancil {
namespace {

// The operand as oneDNN multiplies it, which for a transposed one swaps two strides.
Desc operand(Shape dims, size_t rank, Type type, bool transposed) {
  dims.insert(dims.begin(), rank - dims.size(), 1);
  Shape strides = row_major_strides(dims);
  if (transposed) {
    const bool vector = dims[rank - 1] == 1 || dims[rank - 2] == 1;
    std::swap(dims[rank - 1], dims[rank - 2]);
    std::swap(strides[rank - 1], strides[rank - 2]);
    if (vector) strides = row_major_strides(dims);
  }
  return Desc(dims, type, strides);
}

// A matrix times constant weights, which oneDNN lays out as it likes. Its offsets have 32 bits.
Kernel packed_product(const Problem& p) {
  const Type type = p.device.compute_type;
  const int64_t rows = product(p.result(), 0, p.result().size() - 1), columns = p.result().back();
  const int64_t depth = p.shape(0).back();
  const bool biased = p.inputs.size() == 3;
  using Tag = dnnl::memory::format_tag;
  const dnnl::inner_product_forward::primitive_desc descriptor(
      p.device.engine, dnnl::prop_kind::forward_inference, Desc({rows, depth}, type, Tag::ab),
      Desc({columns, depth}, type, Tag::any), biased ? Desc({columns}, Type::f32, Tag::a) : Desc(),
      Desc({rows, columns}, Type::f32, Tag::ab), primitive_attributes());
  const Desc b = descriptor.weights_desc();
  Kernel kernel{"", p.inputs, p.op.outputs};
  kernel.inputs[0] = p.inputs[0].with(type);
  kernel.inputs[1] = Layout(p.shape(1), p.op.flag("transpose_b") ? b : b.permute_axes({1, 0}));
  kernel.flops = 2.0 * rows * columns * depth;
  const Primitive primitive(kernel, "inner_product", descriptor,
                            {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST});
  kernel.run = [primitive, biased](const Call& call) {
    primitive.run(call, {call.in(0), call.in(1), biased ? call.in(2) : nullptr, call.out(0)});
  };
  return kernel;
}

Kernel matmul(const Problem& p) {
  const size_t most = std::max({p.inputs[0].bytes(), p.inputs[1].bytes(), p.op.outputs[0].bytes()});
  if (p.op.flag("packs") && p.shape(1).size() == 2 && !p.op.flag("transpose_a") && most < 1 << 30)
    return packed_product(p);
  const size_t rank = p.result().size();
  const Type type = p.device.compute_type;
  const Desc a = operand(p.shape(0), rank, type, p.op.flag("transpose_a"));
  const Desc b = operand(p.shape(1), rank, type, p.op.flag("transpose_b"));
  const bool biased = p.inputs.size() == 3;
  const Desc bias = biased ? operand(p.shape(2), rank, Type::f32, false) : Desc();
  const dnnl::matmul::primitive_desc descriptor(
      p.device.engine, a, b, bias, p.op.outputs[0].desc_as(p.result()), primitive_attributes());
  Kernel kernel{"", p.inputs, p.op.outputs};
  for (size_t i : {0, 1}) kernel.inputs[i] = p.inputs[i].with(type);
  kernel.flops = 2.0 * product(p.result()) * a.get_dims().back();
  const Primitive primitive(kernel, "matmul", descriptor,
                            {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST});
  kernel.run = [primitive, biased](const Call& call) {
    primitive.run(call, {call.in(0), call.in(1), biased ? call.in(2) : nullptr, call.out(0)});
  };
  return kernel;
}

const Family kMatmul("matmul", 0, matmul);

}  // namespace
}  // namespace kancil
