#include "kernels/conv/winograd/tiling.h"

namespace kancil::winograd {
namespace {

simd::TiledImages tiled(const Conv& c, const Method& method, bool source) {
  const bool of_x = source != (c.direction == Direction::data);
  const Shape& shape = of_x ? c.x : c.y;
  const Sliding& window = method.window;
  const Shape strides = row_major_strides(of_x ? window.in : window.out);
  const Planes view = planes(shape, of_x ? c.x_format : c.y_format);
  const int64_t block = view.positions * view.lanes;
  simd::TiledImages images{{}, shape[1], view.lanes, block, block * view.blocks, 0, c.half()};
  for (size_t i = 0; i < 3; ++i)
    images.axes[i] = method.cuts[i].tiled(source, strides[i] * view.lanes);
  auto& [depth, height, width] = images.axes;
  const auto step = [](const simd::TiledAxis& a) { return a.stride * a.scale * a.spread * a.side; };
  images.soon = depth.tiles > 1 && window.kernel[0] > 1 ? step(depth)
                : height.side > 1                       ? step(height)
                                                        : 4 * step(width);
  depth.tiles = std::min(depth.tiles, depth.spread);
  return images;
}

}  // namespace

Tiling::Tiling(const Conv& c, const Method& method)
    : loops(method.loops),
      vector(machine().lanes),
      threads(c.device.threads),
      points(method.cuts[1].points() * method.cuts[2].points()),
      transposed(c.direction == Direction::data),
      source(tiled(c, method, true)),
      target(tiled(c, method, false)),
      columns(c.batch * target.axes[0].tiles * target.axes[1].tiles * target.axes[2].tiles),
      slices(ceil_div(method.cuts[0].tiles(), method.cuts[0].dilation)),
      in(round_up(source.channels, vector)),
      out(round_up(target.channels, vector)),
      panel(simd::panel_of(simd::isa())),
      filter_vectors(ceil_div(c.in_channels, vector)),
      taps(product(c.window.kernel)),
      product_(simd::loops<simd::ProductLoops>().multiply) {
  narrow = 2 * source.channels <= vector;
  list_terms(method);
  // Narrower panels compute less for each load, but beat idle threads.
  const auto pieces_of_work = [&] {
    return c.direction == Direction::weights ? ceil_div(in, panel) * points
                                             : ceil_div(rows(), kFewestTiles) * std::ssize(phases);
  };
  while (panel > vector && pieces_of_work() * ceil_div(out, panel) < threads) panel /= 2;
  panels = ceil_div(out, panel);
  panel = round_up(ceil_div(out, panels), vector);
}

void Tiling::list_terms(const Method& method) {
  const auto& [depth, height, width] = method.cuts;
  for (int64_t top : height.sources)
    for (int64_t left : width.sources) pieces.push_back({0, top, left});

  const int64_t step = source.axes[0].scale * source.axes[0].spread;
  std::vector<Term> reads;  // for each source of the first axis, whose phases each rise
  for (int64_t start : depth.sources) {
    if (stacks.empty() || (start - stacks.back().start) % step) stacks.push_back({start, 0});
    stacks.back().halo = (start - stacks.back().start) / step;
    halo = std::max(halo, stacks.back().halo);
    reads.push_back({std::ssize(stacks) - 1, stacks.back().halo, 0, 0, {}});
  }

  const auto join = [&](Term& term, int64_t z, const Start& from, const Start& to) {
    for (int64_t i = 0; i < height.taps; ++i)
      for (int64_t j = 0; j < width.taps; ++j) {
        const int64_t y = height.tap(from[1], to[1], i), x = width.tap(from[2], to[2], j);
        term.taps.push_back(y < 0 || x < 0 ? -1 : (z * height.kernel + y) * width.kernel + x);
      }
    const unsigned rows = height.live(from[1], to[1]), columns = width.live(from[2], to[2]);
    for (int64_t i = 0; i < height.points(); ++i)
      for (int64_t j = 0; j < width.points(); ++j)
        term.live |= uint64_t{rows >> i & columns >> j & 1} << (j * height.points() + i);
    // Skipping so few channels would only break the products up.
    if (narrow) term.live = ~uint64_t{0};
  };
  for (int64_t front : depth.targets)
    for (int64_t top : height.targets)
      for (int64_t left : width.targets) {
        Phase& phase = phases.emplace_back(Phase{{front, top, left}, {}});
        for (size_t i = 0; i < reads.size(); ++i) {
          const int64_t z = depth.tap(depth.sources[i], front, 0);
          for (int64_t piece = 0; z >= 0 && piece < std::ssize(pieces); ++piece) {
            Term& term = phase.terms.emplace_back(reads[i]);
            term.piece = piece;
            join(term, z, pieces[piece], phase.start);
          }
        }
        most_terms = std::max(most_terms, std::ssize(phase.terms));
      }
}

Matrices Tiling::source_room(int64_t slices, int64_t columns, int64_t channels,
                             int64_t slid) const {
  return {std::ssize(stacks) * points, (slices + halo) * columns,
          round_up((std::ssize(pieces) - 1) * span(channels), vector) + channels, slid * columns};
}

// Narrow pieces overwrite the spare lanes of those before them.
void Tiling::transform(const void* x, int64_t stack, const TileRange& range, int64_t channels,
                       Points to) const {
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    const Start start = {stacks[stack].start, pieces[i][1], pieces[i][2]};
    loops.inputs(x, source, range, start.data(), moved(to, 0, i * span(channels), stack * points));
  }
}

Strips Tiling::strips(int64_t most, int64_t workers, bool one_task_each) const {
  constexpr int64_t kLongestRun = 32;
  // A task transforms its halo for itself, so it should be deep rather than wide.
  const int64_t wide =
      halo ? std::clamp<int64_t>(rows() / workers / (12 * halo), 1, most / 4) : most;
  int64_t count = ceil_div(columns, wide);
  // Without a halo a task may have a single slice of a strip, and every worker wants as many.
  if (!halo) count = std::min(columns, ceil_div(round_up(count * slices, workers), slices));
  const int64_t widest = ceil_div(columns, count), units = count * slices;
  const int64_t chunk = std::clamp<int64_t>(most / widest, 1, slices);
  const int64_t runs = one_task_each ? 1 : ceil_div(units, halo ? kLongestRun : chunk);
  const int64_t tasks = std::min(units, round_up(runs, workers));
  Strips s{count, tasks, chunk, widest, 0};
  for (int64_t task = 0; task < tasks; ++task)
    s.longest = std::clamp(first_unit(s, task + 1) - first_unit(s, task), s.longest, slices);
  return s;
}

// Strips differ in width, so tasks get equal numbers of tiles, unless that could leave one none.
int64_t Tiling::first_unit(const Strips& s, int64_t task) const {
  if (rows() < 2 * s.tasks * s.widest) return s.count * slices * task / s.tasks;
  const int64_t row = rows() * task / s.tasks;
  const int64_t strip = ((row / slices + 1) * s.count - 1) / columns;
  const int64_t column = columns * strip / s.count;
  return strip * slices + (row - column * slices) / (columns * (strip + 1) / s.count - column);
}

// The matrices move down by a chunk at a time, so that the halo stays where it is. Each one's new
// rows overwrite the first rows of the next, which are done with.
void Tiling::slide(const Strips& s, int64_t task, const void* x, int64_t channel, int64_t channels,
                   Points v, const std::function<void(const TileRange&, Points)>& body) const {
  const int64_t end = first_unit(s, task + 1);
  for (int64_t unit = first_unit(s, task), run; unit < end; unit += run) {
    const int64_t strip = unit / slices, top = unit % slices;
    const int64_t column = columns * strip / s.count;
    const int64_t wide = columns * (strip + 1) / s.count - column;
    run = std::min(end - unit, slices - top);
    for (int64_t i = 0, chunks = ceil_div(run, s.chunk); i < chunks; ++i) {
      const int64_t first = run * i / chunks, count = run * (i + 1) / chunks - first;
      const Points here = moved(v, halo ? first * wide : 0);
      for (int64_t stack = 0; stack < std::ssize(stacks); ++stack) {
        const int64_t kept = i ? stacks[stack].halo : 0, fresh = count + stacks[stack].halo - kept;
        transform(x, stack,
                  {column, wide, (top + first + kept) * wide, fresh * wide, channel, channels},
                  channels, moved(here, kept * wide));
      }
      body({column, wide, (top + first) * wide, count * wide, channel, channels}, here);
    }
  }
}

void Tiling::transform_source(const void* x, int64_t group, int64_t channels,
                              const std::function<Points(int64_t)>& to) const {
  const int64_t groups = ceil_div(in, group), all = (slices + halo) * columns;
  const int64_t across = groups * stacks.size();
  const int64_t run = std::clamp<int64_t>(all * across / (4 * threads), 1, 16);
  parallel_for(ceil_div(all, run) * across, kSerialWork, [&](int64_t task, int) {
    const int64_t row = task / across * run, stack = task % across / groups, i = task % groups;
    const int64_t count = std::min(run, (slices + stacks[stack].halo) * columns - row);
    if (count > 0)
      transform(x, stack, {0, columns, row, count, i * group, std::min(group, in - i * group)},
                channels, moved(to(i), row));
  });
}

void Tiling::multiply(simd::Product p) const {
  for (int64_t left = p.k; left > 0; left -= p.k) {
    p.k = std::min(left, kMostTerms);
    product_(p);
    p.a += p.k * p.a_column, p.b += p.k * p.b_row, p.accumulate = true, p.next_count = 0;
    std::ranges::fill(p.later, simd::Region{});
  }
}

}  // namespace kancil::winograd
