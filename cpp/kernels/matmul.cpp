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

Kernel matmul(const Problem& p) {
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
