// Of the two factors of the products, the smaller is transformed once and shared. Each thread
// transforms the larger a piece at a time, and uses the piece while it is in cache.
#include "kernels/conv/winograd/tiling.h"

namespace kancil::winograd {
namespace {

// A bank is the filters of one phase and one panel of the target's channels.
struct Convolution : Tiling {
  int64_t banks() const { return phases.size() * panels; }

  // Into how many to cut the tiles, where `tasks` share each block of at most so many.
  int64_t blocks(int64_t tasks, int64_t most) const {
    const auto time = [&](int64_t n) {
      return ceil_div(n * tasks, threads) * (ceil_div(rows(), n) + kFewestTiles);
    };
    const int64_t fewest = ceil_div(rows(), most);
    int64_t best = fewest;
    for (int64_t n = fewest; n <= std::min(fewest + threads, ceil_div(rows(), kFewestTiles)); ++n)
      if (20 * time(n) < 19 * time(best)) best = n;
    return best;
  }

  void transform_bank(const float* w, int64_t bank, int64_t term, int64_t row, int64_t rows,
                      Points u) const {
    const std::vector<Term>& terms = phases[bank / panels].terms;
    if (term >= std::ssize(terms)) return;
    rows = std::min(rows, source.channels - row);
    loops.filters(w, filters(terms[term], row, rows, bank % panels), transposed,
                  moved(u, term * source.channels + row));
  }

  void transform_filters(const float* w, const Matrices& u, const void* memory) const {
    const int64_t rows = in / vector;
    parallel_for(banks() * rows * most_terms, kSerialWork, [&](int64_t task, int) {
      const int64_t bank = task / most_terms / rows, row = task / most_terms % rows * vector;
      transform_bank(w, bank, task % most_terms, row, vector, u.at(memory, bank));
    });
  }

  // The live terms at one point, in as few products as their places allow.
  void sum(const Phase& phase, int64_t point, const TileRange& range, Points v, Points u,
           Points m) const {
    const int64_t k = source.channels;
    const float* b = moved(u, 0, 0, point).data;
    simd::Product p{
        nullptr, nullptr, m.data + point * m.point, range.rows, range.channels, 0, v.row, 1,
        u.row,   m.row};
    // The next point's tiles are fetched too, unless they are still in cache.
    const int64_t tiles = std::min(range.rows + halo * range.columns, 2 * range.rows) * v.row;
    const bool far = spills(tiles);
    if (far) p.later[1] = {moved(v, 0, 0, point + 1).data, tiles};
    const auto flush = [&] {
      const int64_t filters = p.k * p.groups * u.row;
      if (far)
        p.later[0] = {p.b + u.point, filters};
      else
        p.next = p.b + u.point, p.next_count = filters;
      multiply(p);
      p.accumulate = true, p.later[1] = {};
    };
    for (const Term& term : phase.terms) {
      if (term.live >> point & 1) {
        const float* a = source_of(term, v, point, range.columns, in);
        const bool fits = p.a && p.k * p.groups + k <= kMostTerms;
        if (fits && p.groups == 1 && a == p.a + p.k && b == p.b + p.k * u.row) {
          p.k += k;
        } else if (fits && p.k == k &&
                   (p.groups == 1 ||
                    (a - p.a == p.groups * p.a_group && b - p.b == p.groups * p.b_group))) {
          if (p.groups++ == 1) p.a_group = a - p.a, p.b_group = b - p.b;
        } else {
          if (p.a) flush();
          p.a = a, p.b = b, p.k = k, p.groups = 1;
        }
      }
      b += k * u.row;
    }
    if (p.a)
      flush();
    else
      std::fill_n(p.c, p.m * p.c_row, 0.f);
  }

  // Applies it to all phases and channels of these tiles of the target, a row of tiles at a time.
  // They are not dilated.
  void apply(const Epilogue& epilogue, const Call& call, const TileRange& range) const {
    const auto& [depth, height, width] = target.axes;
    const auto cells = [&](size_t i, int64_t tile, int64_t tiles) {
      const simd::TiledAxis& axis = target.axes[i];
      const int64_t step = axis.scale * axis.side, first = phases[0].start[i] + tile * step;
      return std::pair(std::max<int64_t>(first, 0), std::min(first + tiles * step, axis.size));
    };
    for (int64_t row = range.row, taken; row < range.row + range.rows; row += taken) {
      const int64_t column = range.column + row % range.columns, line = column / width.tiles;
      taken = std::min(range.columns - row % range.columns, width.tiles - column % width.tiles);
      const auto [front, back] = cells(0, row / range.columns, 1);
      const auto [top, bottom] = cells(1, line % height.tiles, 1);
      const auto [left, right] = cells(2, column % width.tiles, taken);
      const int64_t at =
          line / height.tiles * target.image + top * height.stride + left * width.stride;
      for (int64_t z = front; z < back; ++z)
        for (int64_t block = 0; block < target.image; block += target.block)
          epilogue(call, at + z * depth.stride + block, (right - left) * width.stride, bottom - top,
                   height.stride);
    }
  }

  bool dilated() const {
    return target.axes[0].spread * target.axes[1].spread * target.axes[2].spread > 1;
  }
};

}  // namespace

void plan_convolution(const Conv& c, const Tiling& tiling, Kernel& kernel) {
  const Convolution g{tiling};
  const bool ready = c.inference;  // its filters arrive transformed
  const int64_t tiles = g.rows(), banks = g.banks(), width = g.width(0);
  const int64_t filter_columns = g.out * g.phases.size() * g.most_terms;
  const int64_t tile_columns = g.stacks.size() * g.pieces.size();
  const bool own_filters = !ready && tiles * tile_columns <= filter_columns && banks >= g.threads;
  const int64_t most = own_filters ? 96 : machine().l2 < 1 << 20 ? 48 : 72;
  // Threads that already share the filters keep their tiles to themselves, if those fill a product.
  const bool own_tiles = !own_filters && tiles >= (ready ? most / 2 : 12) * g.threads;
  const Strips strips = g.strips(most, g.threads);
  // Phases differ in their work, so a task takes them all if that leaves it enough tiles.
  const int64_t phases = g.phases.size();
  const int64_t together = !own_filters && tiles * g.panels >= 6 * g.threads ? phases : 1;
  const int64_t blocks = g.blocks(banks / together, most);

  Matrices u(g.points, g.most_terms * g.source.channels, width);
  Matrices v = own_tiles
                   ? g.source_room(strips.chunk, strips.widest, g.in, g.halo ? strips.longest : 0)
                   : g.source_room(g.slices, g.columns, g.in);
  Matrices m(g.points, own_tiles ? strips.chunk * strips.widest : ceil_div(tiles, blocks), width);
  v.reserve(kernel, own_tiles ? g.threads : 1);
  m.reserve(kernel, g.threads);
  kernel.tasks = own_tiles ? strips.tasks : blocks * banks / together;
  if (ready) {
    const Layout transformed({banks * u.size});
    kernel.weight_transform = std::make_shared<const Kernel>(
        Kernel{kernel.implementation,
               {kernel.inputs[1]},
               {transformed},
               [g, u, transformed](const Call& call) {
                 zero_bytes(call.out(0), transformed.bytes());  // so that equal copies can be told
                 g.transform_filters(call.in(0), u, call.out(0));
               }});
  } else {
    u.reserve(kernel, own_filters ? g.threads : banks);
  }

  // Only a task that makes every channel of its tiles has runs that are long enough to interpret.
  const Finish end(c, kernel, own_tiles && !g.dilated());
  kernel.run = [=, biased = c.biased, y = kernel.outputs[0]](const Call& call) {
    const simd::Epilogue epilogue{biased ? call.in(2) : nullptr, end.addend(call), end.low,
                                  end.high};
    const void* filters = ready ? call.inputs[1] : call.scratch;
    const auto finish = [&](TileRange range, int64_t bank, Points left, Points right, int thread) {
      const Phase& phase = g.phases[bank / g.panels];
      const Points sums = m.at(call.scratch, thread);
      range.channel = bank % g.panels * g.panel, range.channels = g.width(bank % g.panels);
      for (int64_t point = 0; point < g.points; ++point)
        g.sum(phase, point, range, left, right, sums);
      g.loops.outputs(sums, range, phase.start.data(), g.target, epilogue, call.out(0));
    };
    if (!ready && !own_filters) g.transform_filters(call.in(1), u, filters);
    if (own_tiles) {
      parallel_for(strips.tasks, kSerialWork, [&](int64_t task, int thread) {
        g.slide(strips, task, call.in(0), 0, g.in, v.at(call.scratch, thread),
                [&](const TileRange& range, Points left) {
                  for (int64_t bank = 0; bank < banks; ++bank)
                    finish(range, bank, left, u.at(filters, bank), thread);
                  if (end.interpreted) g.apply(*end.interpreted, call, range);
                });
      });
    } else {
      g.transform_source(call.in(0), g.panel, g.in,
                         [&](int64_t i) { return v.at(call.scratch, 0, 0, i * g.panel); });
      parallel_ranges(banks / together * blocks, kSerialWork,
                      [&](int64_t begin, int64_t end, int thread) {
                        for (int64_t task = begin; task < end; ++task) {
                          const int64_t order = task / blocks * together, block = task % blocks;
                          const int64_t row = tiles * block / blocks,
                                        count = tiles * (block + 1) / blocks - row;
                          for (int64_t i = order; i < order + together; ++i) {
                            const int64_t bank = i % phases * g.panels + i / phases;
                            const Points right = u.at(filters, own_filters ? thread : bank);
                            if (own_filters && (task == begin || block == 0))
                              for (int64_t term = 0; term < g.most_terms; ++term)
                                g.transform_bank(call.in(1), bank, term, 0, g.in, right);
                            finish({0, g.columns, row, count, 0, 0}, bank,
                                   v.at(call.scratch, 0, row), right, thread);
                          }
                        }
                      });
    }
    y.clear_padding(call.out(0));
  };
}

}  // namespace kancil::winograd
