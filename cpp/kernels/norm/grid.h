// How batch, instance and group normalization divide a tensor.
//
// A unit is the channel blocks, of one sample or of the whole batch, whose statistics depend on
// nothing else. Each block is cut into pieces, the tasks of a pass, and each piece has its own
// sums.
#pragma once

#include <numeric>

#include "kernels/kernel.h"
#include "simd/norm.h"

namespace kancil {

struct NormGrid {
  static constexpr int64_t kFewestTasks = 64;

  // `groups` is 0 for batch normalization.
  NormGrid(const Layout& x, int64_t groups, int threads)
      : view(planes(x.shape(),
                    product(x.shape(), 2) == 1 && x.plain() ? Format::channels_last : *x.format())),
        half(x.half()),
        channels(x.shape()[1]),
        group(groups ? channels / groups : 1),
        samples(groups ? view.batch : 1) {
    if (!groups && view.blocks == 1) view = {1, 1, view.batch * view.positions, view.lanes};
    const int64_t vector = simd::lanes_of(simd::isa());
    width = view.lanes >= vector ? view.lanes : std::lcm(view.lanes, vector);
    blocks = std::min(view.blocks, std::lcm(group, view.lanes) / view.lanes);
    runs = ceil_div(view.blocks, blocks);
    const int64_t rows = ceil_div(view.positions * view.lanes, width);
    // Pieces shrink, down to a few pages, so that a small tensor has work for many threads.
    const int64_t wanted = std::max<int64_t>(kFewestTasks, 8 * threads);
    const int64_t piece = std::clamp<int64_t>(x.stored() / wanted, 1024, 16384);
    const int64_t most = std::max<int64_t>(piece / width, std::min<int64_t>(piece / 64, 64)),
                  images = view.batch / samples;
    cuts = ceil_div(rows, most);
    piece_rows = ceil_div(rows, cuts);
    cuts = ceil_div(rows, piece_rows);
    piece_planes = ceil_div(images, ceil_div(images, std::max<int64_t>(most / rows, 1)));
    pieces = ceil_div(images, piece_planes) * cuts;
    by_unit = units() % threads == 0 || units() >= 6 * threads;
    slots = by_unit ? threads : units();
    // While a thread's second pass works in cache, its next unit can come in from memory.
    const int64_t unit_size = blocks * view.positions * view.lanes;
    next = by_unit && unit_size * images * (half ? 2 : 4) <= 2 << 20 ? unit_size : 0;
    streams = view.lanes % vector == 0 && outgrows_cache(x);
  }

  int64_t units() const { return samples * runs; }
  int64_t tasks() const { return samples * view.blocks * pieces; }
  int64_t group_count() const { return view.batch / samples * view.positions * group; }

  struct Unit {
    int64_t sample, block, blocks, slot;
    int64_t channel, channels;  // the real ones, without padding
  };
  struct Task {
    simd::NormPiece piece;
    int64_t sums, table;  // its three rows of sums, and its rows of coefficients
  };
  int64_t sums_size() const { return slots * blocks * pieces * 3 * width; }
  int64_t tables_size() const { return slots * blocks * simd::kNormRows * width; }

  Unit unit(int64_t index, int64_t slot) const {
    const int64_t block = index % runs * blocks, count = std::min(blocks, view.blocks - block);
    const int64_t channel = block * view.lanes;
    return {index / runs, block,   count,
            slot,         channel, std::min(count * view.lanes, channels - channel)};
  }

  Task task(const Unit& u, int64_t block, int64_t index) const {
    const int64_t plane = view.positions * view.lanes, start = index % cuts * piece_rows * width;
    const int64_t image = index / cuts * piece_planes, own = u.slot * blocks + block;
    return {{((u.sample + image) * view.blocks + u.block + block) * plane + start,
             std::min(piece_planes, view.batch / samples - image), view.blocks * plane,
             std::min(piece_rows * width, plane - start), width, view.lanes, half, next},
            (own * pieces + index) * 3 * width,
            own * simd::kNormRows * width};
  }

  // Runs before(unit), first(task) on its pieces, between(unit), then second(task). With enough
  // units a thread takes each from start to end, so the second pass finds it in cache. Given
  // a slice, it runs that unit alone.
  template <class Before, class First, class Between, class Second>
  void run(const Slice* slice, Before before, First first, Between between, Second second) const {
    const auto whole_unit = [&](int64_t index, int thread) {
      const Unit u = unit(index, thread);
      const auto piece = [&](int64_t i) {
        Task t = task(u, i / pieces, i % pieces);
        if (slice && !slice->outer) t.piece.next = 0;
        return t;
      };
      before(u);
      for (int64_t i = 0; i < u.blocks * pieces; ++i) first(piece(i));
      between(u);
      for (int64_t i = u.blocks * pieces; i-- > 0;) second(piece(i));
    };
    if (slice) return whole_unit(slice->index, slice->thread);
    const int64_t work = 2 * piece_planes * piece_rows * width, size = blocks * pieces;
    if (by_unit) return parallel_for(units(), size * work, whole_unit);
    const auto piece = [&](int64_t i, auto body) {
      const Unit u = unit(i / size, i / size);
      if (i % size < u.blocks * pieces) body(task(u, i % size / pieces, i % pieces));
    };
    parallel_for(units(), blocks * width, [&](int64_t index, int) { before(unit(index, index)); });
    // Whichever thread ends a unit's first pass goes on to `between`, so the team meets only once.
    std::vector<std::atomic<int64_t>> done(units());
    parallel_ranges(units() * size, work, [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin / size; index * size < end; ++index) {
        const int64_t from = std::max(begin, index * size), to = std::min(end, (index + 1) * size);
        for (int64_t i = from; i < to; ++i) piece(i, first);
        if ((done[index] += to - from) == size) between(unit(index, index));
      }
    });
    parallel_ranges(units() * size, work, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = end; i-- > begin;) piece(i, second);
    });
  }

  Planes view;
  bool half, by_unit, streams;
  int64_t channels, group, samples;  // `group` channels share statistics, in each of `samples`
  int64_t width, blocks, runs, cuts, piece_rows, piece_planes, pieces, slots, next;
};

}  // namespace kancil
