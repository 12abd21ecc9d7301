// The weights' gradient: at each point, a product of the transformed x and dy over all tiles.
#include "kernels/conv/winograd/tiling.h"

namespace kancil::winograd {
namespace {

// A block of the gradient has a group of x's channels, a panel of dy's, and a run of terms.
struct Gradient : Tiling {
  int64_t group = 0;

  int64_t groups() const { return ceil_div(in, group); }
  int64_t channels(int64_t index) const { return std::min(group, in - index * group); }
  const std::vector<Term>& terms() const { return phases[0].terms; }
  Matrices room(int64_t terms) const {
    return {points, (terms - 1) * span(group) + group, width(0)};
  }

  void transform_dy(const void* dy, TileRange range, int64_t index, Points to) const {
    range.channel = index * panel, range.channels = width(index);
    loops.output_gradients(dy, target, range, phases[0].start.data(), to);
  }

  // Terms [first, last) at one point. The pieces of x lie as `range` has them.
  void correlate(int64_t point, int64_t first, int64_t last, const TileRange& range, int64_t rows,
                 int64_t index, Points x, Points dy, Points sums, bool accumulate) const {
    const float* b = dy.data + point * dy.point;
    rows = narrow ? source.channels : rows;
    const auto left = [&](int64_t i) {
      return source_of(terms()[i], x, point, range.columns, range.channels);
    };
    const auto live = [&](int64_t i) { return terms()[i].live >> point & 1; };
    for (int64_t i = first, count; i < last; i += count) {
      for (count = 1; i + count < last && rows == span(group) && live(i + count) == live(i) &&
                      left(i + count) == left(i) + count * rows;)
        ++count;
      if (!live(i)) continue;
      simd::Product p{left(i),
                      b,
                      moved(sums, (i - first) * span(group), 0, point).data,
                      count * rows,
                      width(index),
                      range.rows,
                      1,
                      x.row,
                      dy.row,
                      sums.row,
                      accumulate};
      if (!spills(p.k * (x.row + dy.row) + (last - first) * rows * sums.row))
        p.next = b + dy.point, p.next_count = dy.point;
      else {
        p.later[0] = {p.a + x.point, p.m, p.k, x.row};
        if (i == first) p.later[1] = {b + dy.point, p.k * dy.row};
        if (accumulate) p.later[2] = {p.c + sums.point, p.m * sums.row};
      }
      multiply(p);
    }
  }

  // Rows [row, row + rows) of one term. Points that are not live reach only taps that it lacks.
  // Narrow filters leave out the rows that pad them.
  void finish(int64_t term, int64_t row, int64_t rows, int64_t index, Points sums, float* dw,
              bool accumulate) const {
    loops.filter_gradients(
        sums, filters(terms()[term], row, narrow ? source.channels : rows, index), dw, accumulate);
  }
};

// With few tiles: transforms them all, then each task finishes a block of the filters.
void plan_by_filters(Gradient g, Kernel& kernel) {
  const int64_t pieces = g.pieces.size(), layers = g.most_terms / pieces;
  const auto group_of = [&](int64_t rows) {
    const int64_t groups = ceil_div(g.in, round_up(ceil_div(rows, pieces), g.vector));
    return round_up(ceil_div(g.in, groups), g.vector);
  };
  // A task is one point of a block, and the finishing comes after, if blocks are too few for the
  // threads, or if the sums are small beside the tiles, which a thread then reads for one point.
  const int64_t whole = g.panels * ceil_div(g.in, group_of(g.panel)) * layers;
  const bool small_sums = g.rows() * (pieces * g.in + g.out) >= 4 * g.most_terms * g.in * g.out;
  const bool by_points = small_sums || 5 * whole < 4 * round_up(whole, g.threads);
  g.group = group_of(g.panel * (whole >= 32 * g.threads ? 2 : 1));
  const int64_t groups = g.groups(), blocks = g.panels * groups * layers;
  Matrices v = g.source_room(g.slices, g.columns, g.group), u = g.room(pieces);
  Matrices m(g.points, g.rows(), g.width(0));
  v.reserve(kernel, groups);
  m.reserve(kernel, g.panels);
  u.reserve(kernel, by_points ? blocks : g.threads);
  kernel.tasks = blocks * (by_points ? g.points : 1);
  kernel.run = [=, bytes = kernel.outputs[0].bytes()](const Call& call) {
    if (g.narrow) zero_bytes(call.out(0), bytes);
    g.transform_source(call.in(0), g.group, g.group,
                       [&](int64_t i) { return v.at(call.scratch, i); });
    const int64_t run = std::clamp<int64_t>(g.rows() * g.panels / (4 * g.threads), 1, 16);
    parallel_for(ceil_div(g.rows(), run) * g.panels, kSerialWork, [&](int64_t task, int) {
      const int64_t row = task / g.panels * run, index = task % g.panels;
      g.transform_dy(call.in(1), {0, g.columns, row, std::min(run, g.rows() - row), 0, 0}, index,
                     m.at(call.scratch, index, row));
    });
    const auto sum = [&](int64_t block, int64_t slot, int64_t point) {
      const int64_t first = block % layers * pieces, group = block / layers % groups;
      const int64_t index = block / layers / groups;
      g.correlate(point, first, first + pieces, {0, g.columns, 0, g.rows(), 0, g.group},
                  g.channels(group), index, v.at(call.scratch, group), m.at(call.scratch, index),
                  u.at(call.scratch, slot), false);
    };
    const auto finish = [&](int64_t block, int64_t slot, int64_t piece, int64_t row, int64_t rows) {
      const int64_t group = block / layers % groups;
      if (row < g.channels(group))
        g.finish(block % layers * pieces + piece, group * g.group + row,
                 std::min(rows, g.channels(group) - row), block / layers / groups,
                 u.at(call.scratch, slot, piece * g.span(g.group) + row), call.out(0), false);
    };
    if (!by_points)
      return parallel_for(blocks, kSerialWork, [&](int64_t block, int thread) {
        for (int64_t point = 0; point < g.points; ++point) sum(block, thread, point);
        for (int64_t piece = 0; piece < pieces; ++piece) finish(block, thread, piece, 0, g.group);
      });
    parallel_for(blocks * g.points, kSerialWork,
                 [&](int64_t task, int) { sum(task % blocks, task % blocks, task / blocks); });
    const int64_t rows = g.group / g.vector;
    parallel_for(blocks * pieces * rows, kSerialWork, [&](int64_t task, int) {
      const int64_t block = task / rows / pieces;
      finish(block, block, task / rows % pieces, task % rows * g.vector, g.vector);
    });
  };
}

// With many: a task sums a share of the tiles for a group, and finishes them into the share's own
// copy of the gradient. Very many take several rounds, which keep those sums short.
void plan_by_tiles(Gradient g, int64_t shares, Kernel& kernel) {
  const int64_t most = 96, groups = g.groups(), size = kernel.outputs[0].stored();
  const int64_t rounds = ceil_div(g.rows(), shares * most * kMostTerms / 2);
  const Strips strips = g.strips(most, shares * rounds, true);
  shares = strips.tasks / rounds;
  Matrices v = g.source_room(strips.chunk, strips.widest, g.group, g.halo ? strips.longest : 0);
  Matrices m(g.points, strips.chunk * strips.widest, g.width(0)), u = g.room(g.most_terms);
  v.reserve(kernel, g.threads);
  m.reserve(kernel, g.threads);
  u.reserve(kernel, g.threads * g.panels);
  const size_t copies = kernel.reserve(shares * size);
  kernel.tasks = shares * groups;
  const auto run_round = [=](const Call& call, int64_t task, int thread, int64_t round) {
    const Points dy = m.at(call.scratch, thread);
    const int64_t group = task % groups, share = task / groups;
    bool accumulate = false;
    g.slide(strips, share * rounds + round, call.in(0), group * g.group, g.channels(group),
            v.at(call.scratch, thread), [&](const TileRange& range, Points x) {
              for (int64_t i = 0; i < g.panels; ++i) {
                g.transform_dy(call.in(1), range, i, dy);
                for (int64_t point = 0; point < g.points; ++point)
                  g.correlate(point, 0, g.most_terms, range, range.channels, i, x, dy,
                              u.at(call.scratch, thread * g.panels + i), accumulate);
              }
              accumulate = true;
            });
    for (int64_t i = 0; i < g.panels; ++i)
      for (int64_t term = 0; term < g.most_terms; ++term)
        g.finish(term, group * g.group, g.channels(group), i,
                 u.at(call.scratch, thread * g.panels + i, term * g.span(g.group)),
                 call.temporary(copies) + share * size, round > 0);
  };
  kernel.run = [=](const Call& call) {
    parallel_for(shares * groups, kSerialWork, [&](int64_t task, int thread) {
      if (g.narrow) std::fill_n(call.temporary(copies) + task * size, size, 0.f);
      for (int64_t round = 0; round < rounds; ++round) run_round(call, task, thread, round);
    });
    sum_parts(call.out(0), call.temporary(copies), shares, size);
  };
}

}  // namespace

// It weighs the floats that each plan moves beyond the products, for each point.
void plan_gradient(const Tiling& tiling, Kernel& kernel) {
  Gradient g{tiling};
  const double rows = g.rows(), filters = g.most_terms * g.span(g.in) * g.out;
  const double x = g.stacks.size() * g.pieces.size() * g.span(g.in);
  double least = 2 * rows * (x + g.out) / g.threads;
  int64_t best = 0;
  for (int64_t groups = 1; groups <= std::min(g.threads, g.in / g.vector); ++groups) {
    const int64_t shares = g.threads / groups;
    const int64_t group = round_up(ceil_div(g.in, groups), g.vector);
    const double idle = 1.0 * group / g.in / shares - 1.0 / g.threads;
    const double moved = 3 * filters * group / g.in + (groups - 1) * rows * g.out / g.threads +
                         idle * rows * filters / 14;
    if (moved < least) least = moved, best = shares, g.group = group;
  }
  if (best)
    plan_by_tiles(g, best, kernel);
  else
    plan_by_filters(g, kernel);
}

}  // namespace kancil::winograd
