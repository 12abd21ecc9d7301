// Batch, instance and group normalization make two passes over the data, in either direction. The
// first sums in float32 over short pieces, which combine in double.
#pragma once

#include "kernels/chain.h"
#include "kernels/epilogue.h"
#include "kernels/norm/grid.h"

namespace kancil {

// What the two directions share: the grid, and scratch memory for its sums and coefficients.
struct NormPass {
  using Unit = NormGrid::Unit;
  using Task = NormGrid::Task;

  NormPass(const Problem& p, const Layout& x, Kernel& kernel)
      : layout(x),
        grid(x, p.op.number("groups"), p.device.threads),
        eps(p.op.number("eps")),
        frozen(p.op.flag("frozen")),
        span(grid.blocks * grid.view.lanes),
        sums(kernel.reserve(grid.sums_size())),
        tables(kernel.reserve(grid.tables_size())),
        totals(kernel.reserve<double>(grid.slots * 3 * span)) {}

  // Three cleared rows of `span` totals, one entry for each of the unit's channels.
  double* clear_totals(const Call& call, const Unit& u) const {
    double* own = call.temporary<double>(totals) + u.slot * 3 * span;
    std::fill_n(own, 3 * span, 0.0);
    return own;
  }

  // Calls add(first channel, sums, samples per channel, whether it is the first) for each run of
  // the lanes in the pieces' sums.
  template <class Add>
  void each_sum(const Call& call, const Unit& u, Add add) const {
    const int64_t lanes = grid.view.lanes;
    for (int64_t block = 0; block < u.blocks; ++block)
      for (int64_t index = 0; index < grid.pieces; ++index) {
        const Task task = grid.task(u, block, index);
        float* row = call.temporary(sums) + task.sums;
        add(block * lanes, row, task.piece.planes * task.piece.length / lanes, index == 0);
      }
  }

  // Adds a row's repeats of the channels onto their first columns.
  void fold(float* row) const {
    for (int64_t i = grid.view.lanes; i < grid.width; i += grid.view.lanes)
      for (int64_t lane = 0; lane < grid.view.lanes; ++lane) row[lane] += row[i + lane];
  }

  // Sets one row of the unit's coefficients from value(channel within the unit).
  template <class Value>
  void set_row(const Call& call, const Unit& u, int index, Value value) const {
    const int64_t lanes = grid.view.lanes, width = grid.width;
    for (int64_t block = 0; block < u.blocks; ++block) {
      float* row = call.temporary(tables) +
                   ((u.slot * grid.blocks + block) * simd::kNormRows + index) * width;
      const int64_t real = std::min(lanes, u.channels - block * lanes);
      for (int64_t lane = 0; lane < real; ++lane) row[lane] = value(block * lanes + lane);
      std::fill(row + real, row + lanes, 0.f);
      for (int64_t i = lanes; i < width; ++i) row[i] = row[i - lanes];
    }
  }

  // Normalizes a piece of x, a tile at a time, and stores the expression of that. Meanwhile it
  // fetches the next tile, and what lies `beyond` this one, if that is not 0.
  void through(const Epilogue& expression, const Call& call, const Task& t, void* output,
               int64_t beyond) const {
    alignas(64) float normalized[Evaluator::kTile];
    Evaluator::Frame frame;
    const simd::NormPiece& whole = t.piece;
    const int64_t tile = expression.tile();
    const int64_t whole_rows = std::max(tile / whole.width, int64_t{1}) * whole.width;
    for (int64_t plane = 0; plane < whole.planes; ++plane)
      for (int64_t done = 0, count; done < whole.length; done += count) {
        const int64_t at = whole.offset + plane * whole.step + done;
        const int64_t column = whole.width > tile ? done % whole.width : 0;
        count = std::min({whole.length - done, tile, whole_rows - column});
        frame.step = done + count < whole.length || grid.cuts > 1 ? count : whole.step - done;
        frame.wanted[0] = advance(call.in(0), at + frame.step, whole.half);
        frame.wanted[1] = beyond ? advance(call.in(0), at + beyond, whole.half) : nullptr;
        loops.normalize(whole, call.in(0), at, count, table(call, t), column, normalized);
        expression.from(call, normalized, at, count, output, frame);
      }
  }

  const float* table(const Call& call, const Task& t) const {
    return call.temporary(tables) + t.table;
  }

  // Where the statistics of the unit's first channel are.
  int64_t first_statistic(const Unit& u) const {
    return (u.sample * grid.channels + u.channel) / grid.group;
  }

  const simd::NormLoops& loops = simd::loops<simd::NormLoops>();
  Layout layout;
  NormGrid grid;
  double eps;
  bool frozen;
  int64_t span;
  size_t sums, tables, totals;
};

inline bool on_onednn(const Problem& p) {
  return p.op.number("groups") == 0 && (p.device.onednn_only || p.op.flag("onednn")) &&
         p.inputs[0].bytes() <= INT32_MAX;
}

inline Layout norm_layout(const Problem& p) {
  const Layout& x = p.inputs[0];
  return x.shape().size() == 2 ? Layout(x.shape(), x.type()) : unpacked(x);
}

// Under batch statistics, each unit is a block of channels.
template <class Pass>
void offer_slices(const Problem& p, const Pass& pass, Kernel& kernel) {
  if (p.op.number("groups") > 0) return;
  kernel.slices = slices_of(kernel.inputs[0], p.device.threads);
  kernel.run_slice = [pass](const Call& call, Slice slice) { pass(call, &slice); };
}

}  // namespace kancil
