#include "kernels/attention/attention.h"

#include "simd/random.h"

namespace kancil::attention {
namespace {

// The layout itself if that is `allowed` and has dense rows of float32, and else the plain one.
Layout usable(const Layout& layout, bool allowed) {
  if (layout.half()) return Layout(layout.shape());
  const bool dense = allowed && layout.count() && layout.strides() && layout.strides()->back() == 1;
  return dense ? layout : Layout(layout.shape(), layout.type());
}

}  // namespace

Matrices::Matrices(const Layout& layout, const Shape& batch) : layout(layout), batch(batch) {
  const Shape& shape = layout.shape();
  steps = layout.plain() ? row_major_strides(shape) : *layout.strides();
  for (size_t i = 0; i < shape.size(); ++i) steps[i] *= shape[i] > 1;
  width = shape.empty() ? 1 : shape.back();
  steps.insert(steps.begin(), std::max(batch.size() + 2, steps.size()) - steps.size(), 0);
  pitch = steps.end()[-2];
}

int64_t Matrices::offset(int64_t cell) const {
  int64_t sum = 0;
  for (size_t i = batch.size(); i-- > 0; cell /= batch[i]) sum += cell % batch[i] * steps[i];
  return sum;
}

Rows Matrices::at(const void* data, int64_t cell, Range rows) const {
  float* first = static_cast<float*>(const_cast<void*>(data)) + offset(cell) + rows.first * pitch;
  return {first, rows.count, width, pitch};
}

Attention::Attention(const Problem& p, const Shape& result, size_t strided)
    : batch(result.begin(), result.end() - 2),
      cells(product(batch)),
      queries(result.end()[-2]),
      keys(p.shape(kK).end()[-2]),
      width(p.shape(kK).back()),
      value_width(result.back()),
      masks(p.op.text("masks")),
      dropout(p.op.numbers("dropout")),
      causal(p.op.flag("causal")),
      keeps(p.op.flag("keeps_weights")) {
  // The packed keys and values, and their gradients, share the second cache with two tiles. Half of
  // a causal tile on the diagonal is wasted, so those are lower.
  most_keys = std::clamp<int64_t>(machine().l2 / 32 / std::max(width, value_width), 128, 256);
  most_queries = causal ? 96 : 192;
  for (size_t i = 0; i < p.inputs.size(); ++i)
    inputs.emplace_back(usable(p.inputs[i], i < kScale || i >= saved()), batch);
  for (size_t i = 0; i < p.op.outputs.size(); ++i)
    outputs.emplace_back(usable(p.op.outputs[i], i < strided), batch);
}

Kernel Attention::kernel(int of_keys, int of_values) const {
  Kernel kernel{"kancil:attention", {}, {}};
  for (const Matrices& x : inputs) kernel.inputs.push_back(x.layout);
  for (const Matrices& y : outputs) kernel.outputs.push_back(y.layout);
  const double square = std::min(queries, keys);
  const double pairs = causal ? square * (queries - (square - 1) / 2) : 1.0 * queries * keys;
  kernel.flops = 2 * pairs * cells * (of_keys * width + of_values * value_width);
  return kernel;
}

Tile Attention::tile(int64_t cell, Range rows, Range columns, int64_t pitch) const {
  if (causal) columns.count = std::clamp<int64_t>(rows.end() - columns.first, 0, columns.count);
  const int64_t seen = causal ? rows.first + 1 - columns.first : columns.count;
  return {cell, rows, columns, {rows.count, columns.count, pitch, seen}};
}

simd::Mask Attention::mask(const Call& call, const Tile& tile, size_t index) const {
  const Rows rows = in(call, kMasks + index, tile.cell, tile.queries);
  const int64_t step = rows.width > 1;
  return {simd::Mask::Kind(masks[index]), rows.first + step * tile.keys.first, rows.pitch, step};
}

void Attention::score(const Call& call, const Tile& tile, const Right& k, float* to,
                      const Right::Later& later) const {
  k.times(in(call, kQ, tile.cell, tile.queries), tile.in(to), false, later);
  for (size_t i = 0; i < masks.size(); ++i) loops().mask(tile.shape, to, mask(call, tile, i));
}

void Attention::draw(const Call& call, const Tile& tile, float* to) const {
  const simd::Bernoulli stays{*call.in<uint64_t>(kMasks + masks.size()), float(dropout[0]),
                              float(dropout[1])};
  for (int64_t r = 0; r < tile.queries.count; ++r)
    simd::loops<simd::RandomLoops>().bernoulli(
        stays, (tile.cell * queries + tile.queries.first + r) * keys + tile.keys.first,
        round_up(tile.keys.count, machine().lanes), to + r * tile.shape.pitch);
}

}  // namespace kancil::attention
