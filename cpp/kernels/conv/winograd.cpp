// 3x3 and 5x5 convolution at stride 1 with Winograd's transforms, which need 2.25 to 6.25 times
// fewer products.
//
// Of the two factors of those products, the smaller is transformed once and shared; each thread
// transforms the larger a piece at a time, and uses the piece while it is in cache.
#include "simd/winograd.h"

#include "kernels/conv/conv.h"
#include "simd/product.h"

namespace kancil {
namespace {

using simd::Points;
constexpr int64_t kFewestTiles = 3;  // in a task that is made small for the sake of many threads

// The longest sum that is taken in one go. The output transform magnifies its rounding.
constexpr int64_t kMostTerms = 512;

int64_t points_of(const Conv& c, int side) { return (side + c.w[2] - 1) * (side + c.w[2] - 1); }

// Where a set of Points lives. Odd numbers of cache lines between rows, and between points, keep
// them from competing for the same sets of the cache.
struct Matrices {
  int64_t row, point, size;
  size_t offset = 0;

  Matrices(int64_t points, int64_t rows, int64_t columns)
      : row(columns <= 64 ? columns : round_up(columns, 32) + 16),
        point(round_up(rows * row, 32) + 16),
        size(points * point) {}
  Points at(const void* memory, int64_t copy, int64_t first_row = 0, int64_t column = 0) const {
    const auto* start =
        reinterpret_cast<const float*>(static_cast<const std::byte*>(memory) + offset);
    return {const_cast<float*>(start) + copy * size + first_row * row + column, row, point};
  }
  Matrices& reserve(Kernel& kernel, int64_t copies) {
    offset = kernel.reserve(size * copies);
    return *this;
  }
};

// `source` and `target` are x and y, except that the input's gradient goes from dy to dx.
struct Winograd {
  Winograd(const Conv& c, int side)
      : loops(simd::loops<simd::WinogradLoops>().of(side, c.w[2])),
        product(simd::loops<simd::ProductLoops>().multiply),
        vector(machine().lanes),
        panel(simd::panel_of(simd::isa())),
        points(points_of(c, side)),
        side(side),
        threads(c.device.threads),
        transposed(c.direction == Direction::data) {
    const Shape &from = transposed ? c.y : c.x, &to = transposed ? c.x : c.y;
    const auto images = [&](bool of_x, int64_t top, int64_t left) -> simd::TiledImages {
      const Shape& shape = of_x ? c.x : c.y;
      const Planes view = planes(shape, of_x ? c.x_format : c.y_format);
      const int64_t block = view.positions * view.lanes;
      return {shape[2],
              shape[3],
              shape[1],
              view.lanes,
              block,
              block * view.blocks,
              ceil_div(to[2], side),
              ceil_div(to[3], side),
              top,
              left,
              c.half()};
    };
    const Shape& before = c.window.before;
    source = transposed ? images(false, before[0] + 1 - c.w[2], before[1] + 1 - c.w[2])
                        : images(true, -before[0], -before[1]);
    target = images(transposed, 0, 0);
    tiles = c.batch * target.down * target.across;
    in = round_up(from[1], vector);
    out = round_up(to[1], vector);
    // Narrower panels compute less for each load, but beat idle threads.
    const auto pieces = [&] {
      return c.direction == Direction::weights ? ceil_div(in, panel) * points
                                               : ceil_div(tiles, kFewestTiles);
    };
    while (panel > vector && pieces() * ceil_div(out, panel) < threads) panel /= 2;
    panels = ceil_div(out, panel);
    filter_vectors = ceil_div(c.in_channels, vector);
  }

  int64_t width(int64_t index) const { return std::min(panel, out - index * panel); }

  void multiply(simd::Product p) const {
    for (int64_t left = p.k; left > 0; left -= p.k) {
      p.k = std::min(left, kMostTerms);
      product(p);
      p.a += p.k * p.a_column, p.b += p.k * p.b_row, p.accumulate = true, p.next_count = 0;
    }
  }

  // Tiles [first, first + count) of block `index` of `blocks`.
  std::pair<int64_t, int64_t> block(int64_t index, int64_t blocks) const {
    return {tiles * index / blocks, tiles * (index + 1) / blocks - tiles * index / blocks};
  }

  // Blocks of at most `most` tiles, as many for each thread if there are enough.
  int64_t block_count(int64_t most) const {
    const int64_t blocks = ceil_div(tiles, most);
    return blocks >= threads ? std::min(tiles, round_up(blocks, threads)) : blocks;
  }

  // Transforms every tile, a panel of channels at a time, into to(first tile, panel).
  template <class To>
  void transform_all(auto transform, const void* data, const simd::TiledImages& images,
                     To to) const {
    const int64_t channels = round_up(images.channels, vector), across = ceil_div(channels, panel);
    const int64_t run = std::clamp<int64_t>(tiles * across / threads, 1, 16);
    parallel_for(ceil_div(tiles, run) * across, kSerialWork, [&](int64_t task, int) {
      const int64_t tile = task / across * run, channel = task % across * panel;
      transform(data, images,
                {tile, std::min(run, tiles - tile), channel, std::min(panel, channels - channel)},
                to(tile, task % across));
    });
  }

  void transform_filters(const float* w, const Matrices& u, const void* memory) const {
    const int64_t rows = in / vector;
    parallel_for(panels * rows, kSerialWork, [&](int64_t task, int) {
      const int64_t index = task / rows, row = task % rows * vector;
      loops.filters(w, {filter_vectors, row, vector, index * panel, width(index)}, transposed,
                    u.at(memory, index, row));
    });
  }

  // Applies it to all channels of these tiles of the target, a row of tiles at a time.
  void apply(const Epilogue& epilogue, const Call& call, int64_t tile, int64_t count) const {
    const simd::TiledImages& y = target;
    for (int64_t taken; count > 0; tile += taken, count -= taken) {
      const int64_t left = tile % y.across * side, top = tile / y.across % y.down * side;
      const int64_t at = tile / y.across / y.down * y.image + (top * y.width + left) * y.lanes;
      taken = std::min(count, y.across - left / side);
      for (int64_t block = 0; block < y.image; block += y.block)
        epilogue(call, at + block, std::min(taken * side, y.width - left) * y.lanes,
                 std::min(side, y.height - top), y.width * y.lanes);
    }
  }

  simd::WinogradLoops::Size loops;
  void (*product)(const simd::Product&);
  int64_t vector, panel, points, side, threads;
  bool transposed;
  simd::TiledImages source, target;
  int64_t tiles, in, out, panels, filter_vectors;
};

// The output, or the input's gradient.
void plan_convolution(const Conv& c, const Winograd& g, Kernel& kernel) {
  const bool ready = c.inference;  // its filters arrive transformed
  const bool own_filters = !ready && g.tiles <= g.out && g.panels >= g.threads;
  const int64_t most = own_filters ? 96 : 48;
  // Threads that already share the filters keep their tiles to themselves, if those fill a product.
  const bool splits_tiles = !ready && !own_filters && g.tiles >= 12 * g.threads;
  const int64_t enough =
      splits_tiles ? g.threads
                   : std::min(ceil_div(g.threads, g.panels), ceil_div(g.tiles, kFewestTiles));
  const int64_t blocks =
      std::max(enough, own_filters ? ceil_div(g.tiles, most) : g.block_count(most));
  const bool own_tiles = !own_filters && blocks >= g.threads;
  const int64_t rows = ceil_div(g.tiles, blocks), width = std::min(g.panel, g.out);

  Matrices u(g.points, g.in, width), v(g.points, own_tiles ? rows : g.tiles, g.in),
      m(g.points, rows, width);
  v.reserve(kernel, own_tiles ? g.threads : 1);
  m.reserve(kernel, g.threads);
  kernel.tasks = own_tiles ? blocks : blocks * g.panels;
  if (ready) {
    const Layout transformed({g.panels * u.size});
    kernel.weight_transform = std::make_shared<const Kernel>(
        Kernel{kernel.implementation, {kernel.inputs[1]}, {transformed}, [g, u](const Call& call) {
                 g.transform_filters(call.in(0), u, call.out(0));
               }});
  } else {
    u.reserve(kernel, own_filters ? g.threads : g.panels);
  }

  // Only a task that makes every channel of its tiles has runs that are long enough to interpret.
  const Finish end(c, kernel, own_tiles);
  kernel.run = [=, biased = c.biased, y = kernel.outputs[0]](const Call& call) {
    const simd::Epilogue epilogue{biased ? call.in(2) : nullptr, end.addend(call), end.low,
                                  end.high};
    const void* filters = ready ? call.inputs[1] : call.scratch;
    const auto finish = [&](int64_t tile, int64_t count, int64_t index, Points left, Points right,
                            int thread) {
      const Points sums = m.at(call.scratch, thread);
      for (int64_t i = 0; i < g.points; ++i) {
        const float* b = right.data + i * right.point;
        g.multiply({left.data + i * left.point, b, sums.data + i * sums.point, count,
                    g.width(index), g.source.channels, left.row, 1, right.row, sums.row, false,
                    b + right.point, right.point});
      }
      g.loops.outputs(sums, {tile, count, index * g.panel, g.width(index)}, g.target, epilogue,
                      call.out(0));
    };
    if (!ready && !own_filters) g.transform_filters(call.in(1), u, filters);
    if (own_tiles) {
      parallel_for(blocks, kSerialWork, [&](int64_t task, int thread) {
        const auto [tile, count] = g.block(task, blocks);
        const Points left = v.at(call.scratch, thread);
        g.loops.inputs(call.in(0), g.source, {tile, count, 0, g.in}, left);
        for (int64_t i = 0; i < g.panels; ++i)
          finish(tile, count, i, left, u.at(filters, i), thread);
        if (end.interpreted) g.apply(*end.interpreted, call, tile, count);
      });
    } else {
      g.transform_all(g.loops.inputs, call.in(0), g.source, [&](int64_t tile, int64_t i) {
        return v.at(call.scratch, 0, tile, i * g.panel);
      });
      parallel_ranges(g.panels * blocks, kSerialWork, [&](int64_t begin, int64_t end, int thread) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t i = task / blocks;
          const auto [tile, count] = g.block(task % blocks, blocks);
          const Points right = u.at(filters, own_filters ? thread : i);
          if (own_filters && (task == begin || task % blocks == 0))
            g.loops.filters(call.in(1), {g.filter_vectors, 0, g.in, i * g.panel, g.width(i)},
                            g.transposed, right);
          finish(tile, count, i, v.at(call.scratch, 0, tile), right, thread);
        }
      });
    }
    y.clear_padding(call.out(0));
  };
}

// sums (channels of x, a panel of dy) = the sum over tiles, at one point.
void correlate(const Winograd& g, int64_t point, Points x, Points dy, Points sums, int64_t channels,
               int64_t width, int64_t tiles, bool accumulate) {
  const float* b = dy.data + point * dy.point;
  g.multiply({x.data + point * x.point, b, sums.data + point * sums.point, channels, width, tiles,
              1, x.row, dy.row, sums.row, accumulate, b + dy.point, dy.point});
}

// With few tiles: transforms them all, then each task finishes a block of the filters.
void plan_gradient_by_filters(const Winograd& g, Kernel& kernel) {
  Matrices v(g.points, g.tiles, g.panel), m = v, u(g.points, g.panel, g.panel);
  const int64_t groups = ceil_div(g.in, g.panel);
  v.reserve(kernel, groups);
  m.reserve(kernel, g.panels);
  // With more threads than blocks, a task is one point of a block, and the finishing comes after.
  const bool by_points = g.panels * groups < g.threads;
  u.reserve(kernel, by_points ? g.panels * groups : g.threads);
  kernel.tasks = g.panels * groups * (by_points ? g.points : 1);
  kernel.run = [=](const Call& call) {
    g.transform_all(g.loops.inputs, call.in(0), g.source,
                    [&](int64_t tile, int64_t i) { return v.at(call.scratch, i, tile); });
    g.transform_all(g.loops.output_gradients, call.in(1), g.target,
                    [&](int64_t tile, int64_t i) { return m.at(call.scratch, i, tile); });
    const auto rows = [&](int64_t block) {
      return std::min(g.panel, g.in - block % groups * g.panel);
    };
    const auto sum = [&](int64_t block, int64_t slot, int64_t point) {
      correlate(g, point, v.at(call.scratch, block % groups), m.at(call.scratch, block / groups),
                u.at(call.scratch, slot), rows(block), g.width(block / groups), g.tiles, false);
    };
    if (by_points)
      parallel_for(g.panels * groups * g.points, kSerialWork, [&](int64_t task, int) {
        sum(task / g.points, task / g.points, task % g.points);
      });
    parallel_for(g.panels * groups, kSerialWork, [&](int64_t block, int thread) {
      for (int64_t point = 0; !by_points && point < g.points; ++point) sum(block, thread, point);
      const int64_t i = block / groups;
      g.loops.filter_gradients(
          u.at(call.scratch, by_points ? block : thread), 1, 0,
          {g.filter_vectors, block % groups * g.panel, rows(block), i * g.panel, g.width(i)},
          call.out(0), false);
    });
  };
}

// With many: each share of the tiles sums into its own copy of the transformed gradient. Very many
// take several rounds, which keep those sums short.
void plan_gradient_by_tiles(const Winograd& g, Kernel& kernel) {
  const int64_t blocks = g.block_count(g.in * g.out > 64 * 64 ? 96 : 48);
  const int64_t shares = std::min(blocks, g.threads), rows = ceil_div(g.tiles, blocks);
  const int64_t width = std::min(g.panel, g.out);
  Matrices v(g.points, rows, g.in), m(g.points, rows, width), u(g.points, g.in, width);
  v.reserve(kernel, shares);
  m.reserve(kernel, shares);
  u.reserve(kernel, shares * g.panels);
  kernel.tasks = shares;
  const int64_t rounds = ceil_div(blocks, shares * kMostTerms / 2);
  const auto run_round = [=](const Call& call, int64_t round) {
    parallel_for(shares, kSerialWork, [&](int64_t share, int) {
      const Points x = v.at(call.scratch, share), dy = m.at(call.scratch, share);
      const int64_t part = share * rounds + round, parts = shares * rounds;
      const int64_t first = blocks * part / parts;
      for (int64_t index = first; index < blocks * (part + 1) / parts; ++index) {
        const auto [tile, count] = g.block(index, blocks);
        g.loops.inputs(call.in(0), g.source, {tile, count, 0, g.in}, x);
        for (int64_t i = 0; i < g.panels; ++i) {
          g.loops.output_gradients(call.in(1), g.target, {tile, count, i * g.panel, g.width(i)},
                                   dy);
          for (int64_t point = 0; point < g.points; ++point)
            correlate(g, point, x, dy, u.at(call.scratch, share * g.panels + i), g.in, g.width(i),
                      count, index > first);
        }
      }
    });
    const int64_t groups = g.in / g.vector;
    parallel_for(g.panels * groups, kSerialWork, [&](int64_t task, int) {
      const int64_t i = task / groups, row = task % groups * g.vector;
      g.loops.filter_gradients(u.at(call.scratch, i, row), shares, g.panels * u.size,
                               {g.filter_vectors, row, g.vector, i * g.panel, g.width(i)},
                               call.out(0), round > 0);
    });
  };
  kernel.run = [=](const Call& call) {
    for (int64_t round = 0; round < rounds; ++round) run_round(call, round);
  };
}

double cost(const Conv& c, int side) {
  const int64_t vector = machine().lanes;
  const bool data = c.direction == Direction::data;
  const Shape& map = data ? c.window.in : c.window.out;
  const double from = data ? c.out_channels : c.in_channels;
  const double in = round_up(from, vector),
               out = round_up(data ? c.in_channels : c.out_channels, vector);
  const double tiles = c.batch * ceil_div(map[0], side) * ceil_div(map[1], side);
  const double per_filter = (c.inference ? 1 : 2) * kWeightFetch;  // training transforms it too
  const double depth = c.direction == Direction::weights ? in : from;
  const double handover = c.inference ? 0 : 3e5;  // of the transformed factor, between threads
  return handover + points_of(c, side) *
                        (out * (1.1 * depth * tiles + in * per_filter) + 14 * tiles * (in + out));
}

Kernel make(const Conv& c, int side) {
  const Winograd g(c, side);
  using Tag = dnnl::memory::format_tag;
  const Layout w(c.w, Desc(c.w, Type::f32, g.vector == 16 ? Tag::OIhw16i16o : Tag::OIhw8i8o));
  Kernel kernel = c.kernel(side == 2 ? "kancil:winograd_2x2" : "kancil:winograd_4x4",
                           c.stored(c.x, c.x_format), w, c.stored(c.y, c.y_format));
  if (c.direction != Direction::weights)
    plan_convolution(c, g, kernel);
  else if (2 * g.tiles * (g.in + g.out) <= 3 * g.threads * g.in * g.out)
    plan_gradient_by_filters(g, kernel);
  else
    plan_gradient_by_tiles(g, kernel);
  return kernel;
}

}  // namespace

std::optional<Offer> winograd_conv(const Conv& c) {
  const Sliding& s = c.window;
  if ((s.kernel != Shape{3, 3} && s.kernel != Shape{5, 5}) || s.stride != Shape{1, 1} ||
      s.dilation != Shape{1, 1} || c.groups != 1 || c.suits_amx() ||
      machine().isa == simd::Isa::baseline || std::min(c.in_channels, c.out_channels) < 8)
    return std::nullopt;
  const int side = cost(c, 2) < cost(c, 4) ? 2 : 4;
  // It rounds worse than a direct convolution, so it must win by a margin.
  return Offer{cost(c, side) / 0.85, c.stored(c.x, c.x_format), c.stored(c.y, c.y_format),
               c.own_form(), [&c, side] { return make(c, side); }};
}

}  // namespace kancil
