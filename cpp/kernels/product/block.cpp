#include "kernels/product/block.h"

namespace kancil {
namespace {

const simd::ProductLoops& loops() { return simd::loops<simd::ProductLoops>(); }

// Along dense columns, runs of one vector are no obstacle, since the loops step by vectors.
int64_t vector_step(const View& x, int64_t lanes) {
  return x.columns.run == lanes ? x.columns.jump : lanes;
}
int64_t vectors_end(const View& x, int64_t column, int64_t lanes) {
  return x.columns.run == lanes ? Steps::kEndless : x.turned().run_end(column);
}

}  // namespace

simd::Region View::region(Range down, Range across) const {
  if (down.count <= 0 || across.count <= 0) return {};
  if (columns.step != 1) return rows.step == 1 ? turned().region(across, down) : simd::Region{};
  const int64_t count = std::min(down.end(), run_end(down.first)) - down.first;
  const float* first = at(down.first, across.first);
  if (columns.endless()) return {first, across.count >> half, count, rows.step >> half};
  return {first, count * rows.step >> half, ceil_div(across.count, columns.run),
          columns.jump >> half};
}

void copy_block(View from, const View& to, Range rows, Range columns) {
  const int64_t lanes = machine().lanes;
  const bool turns = from.columns.step != 1;
  if (turns) from = from.turned(), std::swap(rows, columns);
  for (int64_t i = rows.first, bottom = 0; i < rows.end(); i = bottom)
    for (int64_t j = columns.first, right; j < columns.end(); j = right) {
      bottom = std::min(rows.end(), from.run_end(i));
      right = std::min(columns.end(), vectors_end(from, j, lanes));
      (turns ? loops().pack_turned : loops().pack)(
          {from.at(i, j), bottom - i, right - j, from.rows.step, vector_step(from, lanes),
           turns ? to.at(j, i) : to.at(i, j), to.rows.step, vector_step(to, lanes), from.half});
    }
}

// In as few calls as the runs allow.
void multiply_block(simd::Product& p, const View& a, const View& b, const View& c,
                    const Block& block, const Ends& f) {
  const auto& [rows, columns, depth] = block;
  const int64_t lanes = machine().lanes, run = std::min(a.columns.run, b.rows.run);
  const bool regular = a.columns.endless() || b.rows.endless() || a.columns.run == b.rows.run;
  p.a_row = a.rows.step, p.a_column = a.columns.step, p.b_row = b.rows.step, p.c_row = c.rows.step;
  p.b_vector = vector_step(b, lanes), p.c_vector = vector_step(c, lanes), p.half = c.half;
  for (int64_t i = rows.first; i < rows.end(); i += p.m)
    for (int64_t j = columns.first; j < columns.end(); j += p.n)
      for (int64_t k = depth.first; k < depth.end(); k += p.k * p.groups) {
        p.m = std::min({rows.end(), a.run_end(i), c.run_end(i)}) - i;
        p.n = std::min({columns.end(), vectors_end(b, j, lanes), vectors_end(c, j, lanes)}) - j;
        p.k = std::min({depth.end(), a.turned().run_end(k), b.run_end(k)}) - k;
        p.groups = regular && p.k == run ? (depth.end() - k) / run : 1;
        if (p.groups > 1)
          p.a_group = a.offset(i, k + run) - a.offset(i, k),
          p.b_group = b.offset(k + run, j) - b.offset(k, j);
        p.a = a.at(i, k), p.b = b.at(k, j), p.c = c.at(i, j);
        const bool first = k == depth.first, last = k + p.k * p.groups == depth.end();
        p.accumulate = !first;
        p.bias = first && f.bias ? f.bias + j : nullptr;
        p.addend = f.addend ? static_cast<const float*>(advance(f.addend, c.offset(i, j), c.half))
                            : nullptr;
        p.low = last ? f.low : -INFINITY, p.high = last ? f.high : INFINITY;
        loops().multiply(p);
        std::ranges::fill(p.later, simd::Region{});
      }
}

void multiply_by_dots(simd::Product& p, const View& a, const View& b, const View& c,
                      const Block& block, const Ends& f) {
  const int64_t i = block.rows.first, j = block.columns.first, k = block.depth.first;
  p.a = a.at(i, k), p.b = b.at(k, j), p.c = c.at(i, j);
  p.m = block.rows.count, p.n = block.columns.count, p.k = block.depth.count;
  p.a_row = a.rows.step, p.b_row = b.columns.step, p.c_row = c.rows.step;
  p.bias = f.bias ? f.bias + j : nullptr, p.low = f.low, p.high = f.high;
  p.addend = f.addend ? static_cast<const float*>(f.addend) + c.offset(i, j) : nullptr;
  loops().dots(p);
}

}  // namespace kancil
