// Rearranging the channels of a blocked tensor, whose vectors no strides can take apart.
#include "simd/shuffle.h"

#include "kernels/movement/movement.h"
#include "kernels/odometer.h"

namespace kancil {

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
  const int64_t width = simd::lanes_of(simd::isa()), plane = view.positions * view.lanes;
  const auto place = [=](int64_t c) {
    return c / view.lanes * plane + c % view.lanes / width * width;
  };
  Odometer<1> sources;
  for (size_t i = 1; i <= axes; ++i)
    sources.push(result[i], {product(x.shape(), order[i] + 1, axes + 1)});
  std::vector<std::vector<simd::Pick>> vectors(view.blocks * view.lanes / width);
  for (int64_t c = 0; c < origin.shape()[1]; ++c) {
    const int64_t source = sources.at(c)[0];
    std::vector<simd::Pick>& picks = vectors[c / width];
    auto pick = std::ranges::find(picks, place(source), &simd::Pick::offset);
    if (pick == picks.end()) {
      pick = picks.insert(pick, {place(source), {}});
      std::ranges::fill(pick->from, -1);
    }
    pick->from[c % width] = source % width;
  }
  for (std::vector<simd::Pick>& picks : vectors)
    if (picks.empty()) std::ranges::fill(picks.emplace_back().from, -1);  // all padding
  const auto run = [=, half = origin.half(),
                    streams = outgrows_cache(origin) && view.lanes == width](const Call& call) {
    // Runs of positions keep each input vector in cache for all that pick from it.
    constexpr int64_t kRun = 1024;
    const int64_t runs = ceil_div(view.positions, kRun);
    parallel_for(view.batch * runs, kRun * view.blocks * view.lanes, [&](int64_t task, int) {
      const int64_t first = task % runs * kRun,
                    start = task / runs * view.blocks * plane + first * view.lanes;
      for (size_t i = 0; i < vectors.size(); ++i)
        simd::loops<simd::ShuffleLoops>().pick(advance(call.in(0), start, half),
                                               advance(call.out(0), start + place(i * width), half),
                                               std::min(kRun, view.positions - first), view.lanes,
                                               vectors[i].data(), vectors[i].size(), half, streams);
    });
  };
  return Kernel{"kancil:shuffle", {x}, {Layout(result, origin.desc())}, run};
}

}  // namespace kancil
