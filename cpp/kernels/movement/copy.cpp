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
    for (int64_t k = 0; k < tile.near.extent; ++k)
      copy_row(to + k * tile.near.steps[1], from + k * tile.near.steps[0]);
}

template <size_t kBytes>
constexpr auto kCopyFixed = [](void* to, const void* from) { std::memcpy(to, from, kBytes); };

void copy_tile(const Tile& tile, const std::byte* from, std::byte* to, bool streams) {
  const int64_t row = tile.row;
  if (row == 2) return each_row(tile, from, to, kCopyFixed<2>);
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

}  // namespace

std::function<void(const Call&)> copier(std::vector<Run> runs, Type type, bool streams) {
  const int64_t size = size_of(type);
  std::ranges::sort(runs, std::greater(), [](const Run& run) { return std::abs(run.step); });
  Odometer<2> joined;
  for (const Run& run : runs) joined.push(run.extent, {run.stride * size, run.step * size});
  std::vector<Wheel> wheels;  // the target's innermost first
  while (joined.count() > 1) wheels.push_back(joined.pop());
  const auto take = [&](auto place) {
    if (place == wheels.end()) return Wheel{1, {}};
    const Wheel wheel = *place;
    wheels.erase(place);
    return wheel;
  };
  const bool rows = !wheels.empty() && wheels[0].steps == Odometer<2>::Steps{size, size};
  const int64_t row = size * (rows ? take(wheels.begin()).extent : 1);
  const Wheel near = take(wheels.begin());
  const Wheel far = take(
      std::ranges::min_element(wheels, {}, [](const Wheel& w) { return std::abs(w.steps[0]); }));

  // A tile fits well in a core's cache. Where the axes cross, it reads few streams.
  const int64_t room = 2 * machine().l1, piece = std::min(row, room);
  const bool crosses = far.extent > 1 && std::abs(far.steps[0]) < std::abs(near.steps[0]);
  const int64_t most = crosses ? std::max<int64_t>(16, 64 / piece) : room / piece;
  const int64_t across = std::min({near.extent, most, room / piece});
  const int64_t down = std::min(far.extent, room / (piece * across));
  Odometer<2> outer;
  for (auto wheel = wheels.rbegin(); wheel != wheels.rend(); ++wheel)
    outer.push(wheel->extent, wheel->steps);
  const int64_t pieces = ceil_div(row, piece), columns = ceil_div(near.extent, across);
  const int64_t tiles = pieces * columns * ceil_div(far.extent, down);
  const auto copy = [=](const Call& call, int64_t index) {
    const int64_t tile = index % tiles, at = tile % pieces * piece;
    const int64_t k = tile / pieces % columns * across, i = tile / pieces / columns * down;
    auto start = outer.at(index / tiles);
    for (int side : {0, 1}) start[side] += at + k * near.steps[side] + i * far.steps[side];
    copy_tile({std::min(piece, row - at),
               {std::min(across, near.extent - k), near.steps},
               {std::min(down, far.extent - i), far.steps}},
              call.in<std::byte>(0) + start[0], call.out<std::byte>(0) + start[1], streams);
  };
  return [=, total = outer.count() * tiles,
          work = row / size * near.extent * far.extent / tiles](const Call& call) {
    // Each task ends in a slow fence, so there are few.
    const int64_t tasks = std::min<int64_t>(total, 8 * omp_get_max_threads());
    parallel_for(tasks, total * work / tasks, [&](int64_t task, int) {
      for (int64_t i = total * task / tasks; i < total * (task + 1) / tasks; ++i) copy(call, i);
      if (streams) _mm_sfence();
    });
  };
}

}  // namespace kancil
