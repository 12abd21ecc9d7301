// Reshaping and transposing float data, which move nothing where the layout allows.
#include <algorithm>

#include "kernels/kernel.h"
#include "kernels/odometer.h"
#include "simd/shuffle.h"

namespace kancil {
namespace {

// The (N, C, positions) tensor that `x` is a reshaping of, if that one is blocked.
std::optional<Layout> blocked_origin(const Layout& x) {
  const Shape dims = x.desc().get_dims();
  if (x.plain() || dims.size() < 3) return std::nullopt;
  const Layout origin({dims[0], dims[1], product(dims, 2)}, x.desc());
  const int lanes = simd::lanes_of(simd::isa());
  if (origin.is(Format::blocked16) || (lanes <= 8 && origin.is(Format::blocked8))) return origin;
  return std::nullopt;
}

// How many axes after the first make up the origin's channels; 0 if no whole number of them does.
size_t channel_axes(const Shape& shape, const Shape& origin) {
  for (size_t end = 2; end <= shape.size() && shape[0] == origin[0]; ++end)
    if (product(shape, 1, end) == origin[1]) return end - 1;
  return 0;
}

// A transposition among the parts of a split channel axis, as in a channel shuffle.
std::optional<Kernel> shuffle(const Problem& p, const Shape& order) {
  const std::optional<Layout> origin = blocked_origin(p.inputs[0]);
  const size_t axes = origin ? channel_axes(p.shape(0), origin->shape()) : 0;
  for (size_t i = 0; i < order.size(); ++i)
    if ((i == 0 || i > axes) && order[i] != static_cast<int64_t>(i)) return std::nullopt;
  if (!axes) return std::nullopt;

  const Planes view = planes(origin->shape(), *origin->format());
  const int64_t width = simd::lanes_of(simd::isa()), plane = view.positions * view.lanes;
  const auto place = [=](int64_t c) {
    return c / view.lanes * plane + c % view.lanes / width * width;
  };
  Odometer<1> sources;
  for (size_t i = 1; i <= axes; ++i)
    sources.push(p.result()[i], {product(p.shape(0), order[i] + 1, axes + 1)});
  std::vector<std::vector<simd::Pick>> vectors(view.blocks * view.lanes / width);
  for (int64_t c = 0; c < origin->shape()[1]; ++c) {
    const int64_t source = sources.at(c)[0];
    std::vector<simd::Pick>& picks = vectors[c / width];
    auto pick = std::ranges::find(picks, place(source), &simd::Pick::offset);
    if (pick == picks.end()) {
      pick = picks.insert(pick, {place(source), {}});
      std::ranges::fill(pick->from, -1);
    }
    pick->from[c % width] = source % width;
  }
  const auto run = [=, half = origin->half(),
                    streams = outgrows_cache(*origin) && view.lanes == width](const Call& call) {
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
  return Kernel{"kancil:shuffle", p.inputs, {Layout(p.result(), origin->desc())}, run};
}

// Otherwise it is a reorder from a descriptor with permuted dims.
Kernel transpose(const Problem& p) {
  const Shape order = p.op.integers("order");
  if (std::optional<Kernel> kernel = shuffle(p, order)) return *kernel;
  std::vector<int> destination(order.size());
  for (size_t i = 0; i < order.size(); ++i) destination[order[i]] = i;
  Layout source = p.inputs[0];
  if (source.padded() || source.desc_as(source.shape()).is_zero())
    source = Layout(source.shape(), source.type());
  const Layout turned(p.result(), source.desc_as(source.shape()).permute_axes(destination));
  if (const std::optional<Format> format = turned.format())
    return {"kancil:view", {source}, {Layout(p.result(), source.type(), *format)}};
  Kernel kernel = *reorder(p.device, turned, Layout(p.result(), source.type()));
  kernel.inputs = {source};
  return kernel;
}

// A layout other than plain survives if the batch and channel axes do, or if a blocked channel
// axis is only split.
Kernel reshape(const Problem& p) {
  const Layout& x = p.inputs[0];
  const Shape &from = x.shape(), &to = p.result();
  const std::optional<Layout> origin = blocked_origin(x);
  const bool same_channels =
      x.format() && from.size() > 2 && to.size() > 2 && from[0] == to[0] && from[1] == to[1];
  if (from == to || same_channels || (origin && to.size() > 2 && channel_axes(to, origin->shape())))
    return {"kancil:view", {x}, {Layout(to, x.desc())}};
  return {"kancil:view", {Layout(from, x.type())}, {Layout(to, x.type())}};
}

const Family kTranspose("transpose", 1, transpose), kReshape("reshape", 1, reshape);

}  // namespace
}  // namespace kancil
