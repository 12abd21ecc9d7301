// Copying elements of one type between any two sets of strides.
#include <emmintrin.h>

#include <cstring>

#include "kernels/movement/movement.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

using Wheel = Odometer<2>::Wheel;  // with the source's step and the target's, in bytes

// Rows are contiguous on both sides. `near` is the next axis of the target, and `far` the source's.
struct Tile {
  int64_t row;
  Wheel near, far;
};

template <class CopyRow>
void each_row(const Tile tile, const std::byte* from, std::byte* to, CopyRow copy_row) {
  for (int64_t i = 0; i < tile.far.extent; ++i, from += tile.far.steps[0], to += tile.far.steps[1])
#pragma GCC unroll 4
    for (int64_t k = 0; k < tile.near.extent; ++k)
      copy_row(to + k * tile.near.steps[1], from + k * tile.near.steps[0]);
}

template <size_t kBytes>
constexpr auto kCopyFixed = [](void* to, const void* from) { std::memcpy(to, from, kBytes); };

// Elements of 4 bytes, which follow each other along `far` in the source, and `near` in the target.
void turn(const Tile& tile, const std::byte* from, std::byte* to) {
  const auto [row, near, far] = tile;
  const int64_t across = near.extent / 4 * 4, down = far.extent / 4 * 4;
  for (int64_t i = 0; i < down; i += 4)
    for (int64_t k = 0; k < across; k += 4) {
      __m128 v[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        v[j] = _mm_loadu_ps(reinterpret_cast<const float*>(from + (k + j) * near.steps[0]) + i);
      _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        _mm_storeu_ps(reinterpret_cast<float*>(to + (i + j) * far.steps[1]) + k, v[j]);
    }
  each_row({row, {near.extent - across, near.steps}, {down, far.steps}},
           from + across * near.steps[0], to + across * 4, kCopyFixed<4>);
  each_row({row, near, {far.extent - down, far.steps}}, from + down * 4, to + down * far.steps[1],
           kCopyFixed<4>);
}

void copy_tile(const Tile& tile, const std::byte* from, std::byte* to, bool streams) {
  const int64_t row = tile.row;
  if (row == 2) return each_row(tile, from, to, kCopyFixed<2>);
  if (row == 4 && tile.near.steps[1] == 4 && tile.far.steps[0] == 4) return turn(tile, from, to);
  if (row == 4) return each_row(tile, from, to, kCopyFixed<4>);
  if (row == 32) return each_row(tile, from, to, kCopyFixed<32>);
  if (row == 64 && !streams) return each_row(tile, from, to, kCopyFixed<64>);
  // Only whole lines are worth writing past the cache.
  const int64_t places = reinterpret_cast<intptr_t>(to) | tile.near.steps[1] | tile.far.steps[1];
  if (!streams || (row < 4096 && (places | row) % 64))
    return each_row(tile, from, to, [=](void* a, const void* b) { std::memcpy(a, b, row); });
  each_row(tile, from, to, [=](std::byte* a, const std::byte* b) {
    int64_t done = -reinterpret_cast<uintptr_t>(a) % 64;
    if (done) std::memcpy(a, b, done);
    for (; done + 64 <= row; done += 64)
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128(reinterpret_cast<__m128i*>(a + done) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(b + done) + i));
    if (done < row) std::memcpy(a + done, b + done, row - done);
  });
}

// A Move, cut into tiles that fit well in a core's cache.
struct Tiling {
  Tiling(Move given, int64_t size) : move(std::move(given)) {
    move.from *= size, move.to *= size;
    std::ranges::sort(move.runs, std::greater(), [](const Run& run) { return std::abs(run.step); });
    Odometer<2> joined;
    for (const Run& run : move.runs) joined.push(run.extent, {run.stride * size, run.step * size});
    elements = joined.count();
    std::vector<Wheel> wheels;  // the target's innermost first
    while (joined.count() > 1) wheels.push_back(joined.pop());
    const auto take = [&](auto place) {
      if (place == wheels.end()) return Wheel{1, {}};
      const Wheel wheel = *place;
      wheels.erase(place);
      return wheel;
    };
    const auto source_step = [](const Wheel& wheel) { return std::abs(wheel.steps[0]); };
    auto& [row, near, far] = all;
    const bool rows = !wheels.empty() && wheels[0].steps == Odometer<2>::Steps{size, size};
    row = size * (rows ? take(wheels.begin()).extent : 1);
    near = take(wheels.begin());
    far = take(std::ranges::min_element(wheels, {}, source_step));
    for (auto wheel = wheels.rbegin(); wheel != wheels.rend(); ++wheel)
      outer.push(wheel->extent, wheel->steps);

    // Where the axes cross, a tile reads as few streams as fill it.
    piece = std::min(row, 2 * machine().l1);
    const int64_t room = 2 * machine().l1 / piece;
    const bool crosses = source_step(far) < source_step(near);
    across =
        std::min({near.extent, room, crosses ? std::max<int64_t>(16, room / far.extent) : room});
    down = std::min(far.extent, room / across);
    pieces = ceil_div(row, piece), columns = ceil_div(near.extent, across);
    tiles = pieces * columns * ceil_div(far.extent, down);
  }

  void copy(const Call& call, int64_t index, bool streams) const {
    const auto& [row, near, far] = all;
    const int64_t tile = index % tiles, at = tile % pieces * piece;
    const int64_t k = tile / pieces % columns * across, i = tile / pieces / columns * down;
    auto start = outer.at(index / tiles);
    for (int side : {0, 1}) start[side] += at + k * near.steps[side] + i * far.steps[side];
    copy_tile({std::min(piece, row - at),
               {std::min(across, near.extent - k), near.steps},
               {std::min(down, far.extent - i), far.steps}},
              call.in<std::byte>(move.input) + move.from + start[0],
              call.out<std::byte>(move.output) + move.to + start[1], streams);
  }

  Move move;
  Tile all;
  Odometer<2> outer;
  int64_t elements, piece, across, down, pieces, columns, tiles;
};

// Consecutive tiles of one Tiling, and how far through it they are.
struct Batch {
  double progress;
  size_t tiling;
  int64_t begin, end;
};

}  // namespace

std::function<void(const Call&)> copier(const std::vector<Move>& moves, Type type, bool streams) {
  std::vector<Tiling> tilings;
  std::vector<Batch> batches;
  int64_t work = 0;
  for (const Move& move : moves) {
    const Tiling& t = tilings.emplace_back(move, size_of(type));
    const int64_t total = t.outer.count() * t.tiles;
    const int64_t each = ceil_div(total, ceil_div(t.elements, kSerialWork));
    for (int64_t i = 0; i < total; i += each)
      batches.push_back({1.0 * i / total, tilings.size() - 1, i, std::min(i + each, total)});
    work += t.elements;
  }
  std::ranges::stable_sort(batches, {}, &Batch::progress);
  return [=, count = std::ssize(batches)](const Call& call) {
    // Each task may end in a slow fence, so there are few.
    const int64_t tasks = std::min<int64_t>(count, 8 * omp_get_max_threads());
    parallel_for(tasks, work / std::max<int64_t>(tasks, 1), [&](int64_t task, int) {
      for (int64_t b = count * task / tasks; b < count * (task + 1) / tasks; ++b)
        for (int64_t i = batches[b].begin; i < batches[b].end; ++i)
          tilings[batches[b].tiling].copy(call, i, streams);
      if (streams) _mm_sfence();
    });
  };
}

}  // namespace kancil
