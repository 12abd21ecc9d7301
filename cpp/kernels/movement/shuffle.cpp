// Rearranging the channels of a blocked tensor, whose vectors no strides can take apart.
#include "simd/shuffle.h"

#include <xmmintrin.h>

#include <cstring>

#include "kernels/movement/movement.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

// How one vector of the output is made, from the offset of each lane's source, or -1 for padding.
// Moving lanes is slow, so the sources are loaded at offsets where they fall in different lanes.
struct Recipe {
  Recipe(const int64_t* sources, int64_t width) {
    std::ranges::fill(from, -1);
    std::vector<int64_t> left;
    for (int64_t lane = 0; lane < width; ++lane)
      if (sources[lane] >= 0) left.push_back(lane);
    std::vector<bool> used(width);
    do {
      const auto fits = [&](int64_t lane, int64_t offset) {
        const int64_t slot = sources[lane] - offset;
        return slot >= 0 && slot < width && !used[slot];
      };
      // Of the loads that serve the first lane left, the one that serves most. Aligned is best.
      simd::Pick pick{};
      int64_t most = 0;
      for (int64_t i = 0; i < width && !left.empty(); ++i) {
        const int64_t offset = sources[left[0]] - (sources[left[0]] + i) % width;
        const int64_t served = std::ranges::count_if(left, [&](auto l) { return fits(l, offset); });
        if (fits(left[0], offset) && served > most) pick.offset = offset, most = served;
      }
      std::erase_if(left, [&](int64_t lane) {
        if (!fits(lane, pick.offset)) return false;
        from[lane] = sources[lane] - pick.offset;
        pick.taken[from[lane]] = -1;
        return used[from[lane]] = true, true;
      });
      picks.push_back(pick);
    } while (!left.empty());
  }

  std::vector<simd::Pick> picks;
  int32_t from[16];
};

}  // namespace

std::optional<std::pair<Layout, size_t>> blocked_origin(const Layout& x, const Shape& shape) {
  if (x.plain() || x.gaps() || shape.size() < 3) return std::nullopt;
  for (size_t end = 2; end <= shape.size(); ++end)
    for (Format format : {Format::blocked16, Format::blocked8}) {
      const Layout origin({shape[0], product(shape, 1, end), product(shape, end)}, x.type(),
                          format);
      const bool whole_vectors = planes(origin.shape(), format).lanes >= machine().lanes;
      if (whole_vectors && Layout(x.shape(), origin.desc()) == x) return {{origin, end - 1}};
    }
  return std::nullopt;
}

std::optional<Kernel> shuffle(const Request& op, const Layout& x) {
  const auto found = op.name == "transpose" ? blocked_origin(x, x.shape()) : std::nullopt;
  if (!found) return std::nullopt;
  const Layout origin = found->first;
  const size_t axes = found->second;
  const Shape order = op.integers("order"), &result = op.outputs[0].shape();
  for (size_t i = 0; i < order.size(); ++i)
    if ((i == 0 || i > axes) && order[i] != static_cast<int64_t>(i)) return std::nullopt;

  const Planes view = planes(origin.shape(), *origin.format());
  const int64_t width = machine().lanes, plane = view.positions * view.lanes;
  const auto place = [=](int64_t c) { return c / view.lanes * plane + c % view.lanes; };
  Odometer<1> channels;
  for (size_t i = 1; i <= axes; ++i)
    channels.push(result[i], {product(x.shape(), order[i] + 1, axes + 1)});
  Shape sources(view.blocks * view.lanes, -1), needed;  // `needed` has blocks, as first read
  std::vector<bool> seen(view.blocks);
  for (int64_t c = 0; c < origin.shape()[1]; ++c) {
    const int64_t source = channels.at(c)[0], block = source / view.lanes;
    sources[c] = place(source);
    if (!seen[block]) needed.push_back(block), seen[block] = true;
  }
  std::vector<Recipe> recipes;
  for (size_t c = 0; c < sources.size(); c += width) recipes.emplace_back(&sources[c], width);

  const auto run = [=, size = size_of(origin.type()), half = origin.half(),
                    streams = outgrows_cache(origin) && view.lanes == width](const Call& call) {
    const std::byte* in = call.in<std::byte>(0);
    std::byte* out = call.out<std::byte>(0);
    const auto by_lane = [&](int64_t at) {
      for (size_t c = 0; c < sources.size(); ++c)
        sources[c] < 0
            ? std::memset(out + (at + place(c)) * size, 0, size)
            : std::memcpy(out + (at + place(c)) * size, in + (at + sources[c]) * size, size);
    };
    // Runs of positions keep each input vector in cache for all that pick from it.
    constexpr int64_t kLead = 4;
    const int64_t most = machine().l1 / (32 * view.lanes);
    const int64_t runs = ceil_div(view.positions, most), tasks = view.batch * runs;
    parallel_for(
        tasks, std::min(most, view.positions) * view.blocks * view.lanes, [&](int64_t task, int) {
          int64_t start = task / runs * view.blocks * plane + task % runs * most * view.lanes;
          int64_t count = std::min(most, view.positions - task % runs * most);
          // At the tensor's two ends, a shifted load would reach outside it.
          if (task == 0) by_lane(start), start += view.lanes, --count;
          if (task == tasks - 1 && count) by_lane(start + --count * view.lanes);
          for (size_t i = 0; i < recipes.size() && count; ++i) {
            // Several vectors read the same blocks, so fetching one each keeps memory evenly busy.
            const int64_t next = i * width / view.lanes + kLead;
            const int64_t ahead =
                needed[next % view.blocks] * plane + next / view.blocks * most * view.lanes;
            const Recipe& r = recipes[i];
            simd::loops<simd::ShuffleLoops>().pick(
                in + start * size, out + (start + place(i * width)) * size, count, view.lanes,
                {r.picks.data(), std::ssize(r.picks), r.from, ahead, half, streams});
          }
          if (streams) _mm_sfence();
        });
  };
  return Kernel{"kancil:shuffle", {x}, {Layout(result, origin.desc())}, run};
}

}  // namespace kancil
