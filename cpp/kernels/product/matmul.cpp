#include "kernels/product/matmul.h"

namespace kancil {
namespace {

Shape batch_of(Shape shape, size_t rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  shape.resize(rank - 2);
  return shape;
}

Kernel choose(const Problem& p) {
  const Matmul matmul(p);
  if (p.op.flag("packs") && p.shape(1).size() == 2 && !matmul.transposed_a)
    if (std::optional<Kernel> packed = onednn_packed_matmul(matmul)) return *packed;
  if (std::optional<Kernel> library = onednn_matmul(matmul)) return *library;
  return general_matmul(matmul);
}

const Family kMatmul("matmul", 0, choose);

}  // namespace

Matmul::Matmul(const Problem& p)
    : problem(p),
      transposed_a(p.op.flag("transpose_a")),
      transposed_b(p.op.flag("transpose_b")),
      biased(p.inputs.size() == 3),
      m(p.result().end()[-2]),
      n(p.result().back()),
      k(p.shape(0).end()[transposed_a ? -2 : -1]),
      batch(batch_of(p.result(), p.result().size())),
      a_batch(batch_of(p.shape(0), p.result().size())),
      b_batch(batch_of(p.shape(1), p.result().size())) {
  transposed_a &= m > 1 && k > 1;
  transposed_b &= n > 1 && k > 1;
  if (transposed_a || product(b_batch) > 1) return;
  m *= product(batch);
  batch = a_batch = b_batch = {};
}

Kernel Matmul::kernel(std::string implementation) const {
  Kernel kernel{std::move(implementation), problem.inputs, problem.op.outputs};
  for (size_t i : {0, 1}) kernel.inputs[i] = problem.inputs[i].with(problem.device.compute_type);
  kernel.flops = 2.0 * product(batch) * m * n * k;
  return kernel;
}

}  // namespace kancil
