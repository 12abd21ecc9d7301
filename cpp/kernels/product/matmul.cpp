#include "kernels/product/matmul.h"

#include <utility>

#include "kernels/product/product.h"

namespace kancil {
namespace {

Shape batch_of(Shape shape, size_t rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  shape.resize(rank - 2);
  return shape;
}

// Which axis of a matrix takes in the tensor's leading axes.
enum class Joins { none, rows, columns };

// The leading axes and `axis` as one, if two strides can describe that.
std::optional<Steps> joined(const Shape& shape, const Shape& strides, size_t axis) {
  std::vector<std::pair<int64_t, int64_t>> levels;  // (extent, stride), innermost first
  for (size_t i = shape.size() - 1; i-- > 0;) {
    const size_t at = i == shape.size() - 2 ? axis : i;
    if (shape[at] == 1) continue;
    if (!levels.empty() && levels.back().first * levels.back().second == strides[at])
      levels.back().first *= shape[at];
    else
      levels.emplace_back(shape[at], strides[at]);
  }
  if (levels.size() > 2) return std::nullopt;
  if (levels.size() == 2) return Steps{levels[0].second, levels[0].first, levels[1].second};
  return Steps{levels.empty() ? 1 : levels[0].second};
}

// The tensor as matrices with `rank` leading axes, if the product can reach them where they lie.
std::optional<Matrix> matrix_of(const Layout& layout, bool turned, Joins joins, size_t rank) {
  const std::optional<Shape> strides = layout.strides();
  if (!strides) return std::nullopt;
  const Shape& shape = layout.shape();
  const size_t leading = shape.size() - 2;
  const auto steps = [&](size_t axis, Joins which) {
    if (joins == which) return joined(shape, *strides, axis);
    return std::optional(Steps{shape[axis] == 1 ? 1 : (*strides)[axis]});
  };
  const auto rows = steps(leading + turned, Joins::rows);
  const auto columns = steps(leading + !turned, Joins::columns);
  if (!rows || !columns || (rows->step != 1 && columns->step != 1)) return std::nullopt;
  Matrix matrix{*rows, *columns, layout.half(), Shape(rank)};
  for (size_t i = 1; i <= std::min(rank, leading); ++i)
    if (shape[leading - i] > 1) matrix.batch[rank - i] = (*strides)[leading - i];
  return matrix;
}

// A constant b as `Matrix::packed` describes it.
Layout packed_weights(const Matmul& p) {
  using Tag = dnnl::memory::format_tag;
  const int64_t lanes = machine().lanes;
  const Desc desc({p.n, p.k, 1}, Type::f32,
                  lanes == 16  ? Tag::Acb16a
                  : lanes == 8 ? Tag::Acb8a
                               : Tag::Acb4a);
  return Layout(p.problem.shape(1), p.transposed_b ? desc : desc.permute_axes({1, 0, 2}));
}

Kernel own_matmul(const Matmul& p) {
  Kernel kernel = p.kernel("kancil:product");
  const bool folds = p.problem.op.flag("folds");
  const Shape& result = p.problem.result();
  ProductProblem q{};
  q.m = result.end()[-2], q.n = p.n, q.k = p.k, q.batch = batch_of(result, result.size());
  q.sums_columns = kernel.outputs.size() == 2;

  // Takes the layout that is given or wished if it can, and otherwise leaves the plain one.
  const size_t rank = q.batch.size();
  const auto take = [&](Layout& plain, const Layout& given, bool turned, Joins joins) {
    if (given.type() == plain.type() && matrix_of(given, turned, joins, rank)) plain = given;
    return *matrix_of(plain, turned, joins, rank);
  };
  const std::vector<Layout>& given = p.problem.inputs;
  q.a = take(kernel.inputs[0], given[0], p.transposed_a, folds ? Joins::columns : Joins::none);
  q.b = take(kernel.inputs[1], given[1], p.transposed_b, folds ? Joins::rows : Joins::none);
  // An epilogue needs a Format, and saves more than a copy.
  const Layout& wish = p.problem.op.outputs[0];
  q.c = take(kernel.outputs[0], p.problem.epilogue ? unpacked(wish) : wish, false, Joins::none);
  // A bias and sums belong to the columns, which a transposed product would lose.
  const bool may_swap = !p.biased && !q.sums_columns && q.a.columns.endless() && q.b.rows.endless();
  if (q.c.columns.step != 1 && !may_swap)
    q.c = *matrix_of(kernel.outputs[0] = Layout(result), false, Joins::none, rank);

  if (!folds && product(p.b_batch) == 1) {
    const auto a = matrix_of(kernel.inputs[0], p.transposed_a, Joins::rows, 0);
    const auto c = matrix_of(kernel.outputs[0], false, Joins::rows, 0);
    if (a && c && a->rows.endless() && c->rows.endless())
      q.a = *a, q.c = *c, q.m *= product(std::exchange(q.batch, {}));
  }
  // The transposed product writes columns, and makes a row of a matrix's product with a vector.
  const bool swaps = q.c.columns.step != 1 ||
                     (may_swap && q.n == 1 && q.a.columns.step != 1 && q.c.rows.step == 1);
  if (swaps) q = {q.n, q.m, q.k, q.b.turned(), q.a.turned(), q.c.turned(), q.batch};
  if (p.packs && !swaps && !q.b.half && p.n >= machine().lanes) {
    kernel.inputs[1] = packed_weights(p), q.b = Matrix::packed(p.k);
    q.b.batch.resize(q.batch.size());
  }

  kernel.run = [=, run = plan_product(q, p.problem, kernel), biased = p.biased,
                sums = q.sums_columns](const Call& call) {
    run(call, {call.in(swaps), call.in(!swaps), call.out(0), biased ? call.in(2) : nullptr, nullptr,
               sums ? call.out(1) : nullptr});
  };
  return kernel;
}

// oneDNN has the instructions for bfloat16, and AMX.
Kernel choose(const Problem& p) {
  const Matmul matmul(p);
  if (p.device.onednn_only || p.device.compute_type == Type::bf16)
    if (std::optional<Kernel> library = onednn_matmul(matmul)) return *library;
  return own_matmul(matmul);
}

const Family kMatmul("matmul", 2, choose, Family::kStrides);

}  // namespace

Matmul::Matmul(const Problem& p)
    : problem(p),
      transposed_a(p.op.flag("transpose_a")),
      transposed_b(p.op.flag("transpose_b")),
      biased(p.inputs.size() == 3),
      packs(p.op.flag("packs") && p.shape(1).size() == 2),
      m(p.result().end()[-2]),
      n(p.result().back()),
      k(p.shape(0).end()[transposed_a ? -2 : -1]) {
  if (p.op.flag("folds")) {
    k = p.inputs[0].count() / m;
    return;
  }
  const size_t rank = p.result().size();
  batch = batch_of(p.result(), rank);
  a_batch = batch_of(p.shape(0), rank), b_batch = batch_of(p.shape(1), rank);
  if (transposed_a || product(b_batch) > 1) return;
  m *= product(batch);
  batch = a_batch = b_batch = {};
}

Kernel Matmul::kernel(std::string implementation) const {
  Kernel kernel{std::move(implementation), problem.inputs, {}};
  for (size_t i : {0, 1}) kernel.inputs[i] = Layout(problem.shape(i), problem.device.compute_type);
  for (const Layout& output : problem.op.outputs) kernel.outputs.emplace_back(output.shape());
  kernel.flops = 2.0 * product(batch) * m * n * k;
  return kernel;
}

}  // namespace kancil
