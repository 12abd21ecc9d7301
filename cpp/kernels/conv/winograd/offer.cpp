// Which of Winograd's transforms suits a convolution, and at what cost.
#include <bit>
#include <map>

#include "kernels/conv/winograd/tiling.h"

namespace kancil {
namespace {

using namespace winograd;

// Of a tile's source and its target. They bound the lists that a kernel keeps.
constexpr int64_t kMostStarts = 256;

double cost(const Conv& c, const Method& method) {
  const auto& [depth, height, width] = method.cuts;
  const int64_t vector = machine().lanes;
  const bool data = c.direction == Direction::data;
  const double from = data ? c.out_channels : c.in_channels;
  const double in = round_up(from, vector),
               out = round_up(data ? c.in_channels : c.out_channels, vector);
  const bool narrow = 2 * from <= vector;
  const double points = height.points() * width.points();
  const double pieces = height.sources.size() * width.sources.size();
  const double phases = depth.targets.size() * height.targets.size() * width.targets.size();
  const double filters = depth.kernel * pieces * phases / depth.targets.size() * points;
  const double products = narrow ? filters : depth.kernel * height.products() * width.products();
  const double slices = round_up(depth.tiles(), std::min(depth.tiles(), depth.dilation));
  const double columns = c.batch * height.tiles() * width.tiles(), tiles = slices * columns;
  const double read = std::min<double>(slices * depth.sources.size(),
                                       slices * (data ? 1 : depth.stride) + depth.kernel - 1);
  const double per_filter = (c.inference ? 1 : 2) * kWeightFetch;  // training transforms it too
  const double sum = c.direction == Direction::weights && !narrow ? in : from;
  const double handover = c.inference ? 0 : 6e5;  // of the transformed factor, between threads
  // These were fitted to the times of random convolutions.
  const double run = from * pieces;  // of the sum, or of the weights' gradient's rows
  const double brevity = !narrow                             ? 1
                         : c.direction == Direction::weights ? std::max(1.0, 6 / run)
                                                             : 1 + 2 / run;
  const double product = brevity * (out > vector ? 1.1 : 1.3);
  // Phases that are only copied have small tiles, and no arithmetic to hide their fetching.
  const double transform = (8 + 0.75 * vector) * (method.loops.taps == 1 ? 1.9
                                                  : points > 36          ? 1.15
                                                                         : 1);
  const double sources = read * columns * pieces * in * (narrow ? 1.5 : 1);
  return handover + out * (product * products * sum * tiles + filters * from * per_filter) +
         transform * points * (sources + tiles * phases * out);
}

std::string name(const simd::Transforms& loops) {
  if (loops.taps == 1) return "kancil:phases";
  const std::string side = std::to_string(loops.side);
  return "kancil:winograd_" + side + (loops.axes == 2 ? "x" + side : "");
}

Kernel make(const Conv& c, const Method& method) {
  using Tag = dnnl::memory::format_tag;
  const Layout w(c.w, Desc({c.w[0], c.w[1], product(c.window.kernel)}, Type::f32,
                           machine().lanes == 16 ? Tag::OIw16i16o : Tag::OIw8i8o));
  Kernel kernel =
      c.kernel(name(method.loops), c.stored(c.x, c.x_format), w, c.stored(c.y, c.y_format));
  const Tiling tiling(c, method);
  if (c.direction == Direction::weights)
    plan_gradient(tiling, kernel);
  else
    plan_convolution(c, tiling, kernel);
  return kernel;
}

// Neighbouring axes along which nothing slides become one.
Sliding merged(Sliding s) {
  const auto still = [&](size_t i) {
    return s.kernel[i] * s.stride[i] == 1 && s.before[i] == 0 && s.in[i] == s.out[i];
  };
  for (size_t i = s.rank() - 1; i > 0; --i) {
    if (!still(i - 1) || !still(i)) continue;
    s.out[i - 1] = s.in[i - 1] *= s.in[i];
    for (Shape* sizes : {&s.in, &s.out, &s.kernel, &s.stride, &s.dilation, &s.before})
      sizes->erase(sizes->begin() + i);
  }
  return s;
}

// The window as three axes, with a bit for each that is transformed.
std::vector<std::pair<Sliding, unsigned>> arrangements(const Sliding& window) {
  const Sliding wide = window.widened(3);
  Sliding deep = wide;  // an image's rows serve as slices
  if (window.rank() == 2)
    for (Shape* sizes :
         {&deep.in, &deep.out, &deep.kernel, &deep.stride, &deep.dilation, &deep.before})
      std::swap(sizes->at(0), sizes->at(1));
  return {{wide, 0b110}, {deep, 0b100}, {wide, 0b010}};
}

std::vector<Method> methods(const Sliding& window, bool transposed) {
  std::vector<Method> found;
  for (const auto& [s, axes] : arrangements(window))
    for (const simd::Transforms& loops : simd::loops<simd::WinogradLoops>().sizes) {
      const auto transformed = [&](size_t i) { return axes >> i & 1; };
      // Only phases of several taps gain from interpolation.
      const auto suits = [&](size_t i) {
        return !transformed(i) || (s.kernel[i] > s.stride[i]) == (loops.taps > 1);
      };
      if (std::popcount(axes) != loops.axes || !suits(1) || !suits(2)) continue;
      const auto cut = [&](size_t i) {
        return Cut(s, i, transposed, transformed(i) ? loops.side : 1,
                   transformed(i) ? loops.taps : 1);
      };
      const Method method{loops, s, {cut(0), cut(1), cut(2)}};
      int64_t starts = 1;
      for (const Cut& axis : method.cuts) starts *= axis.sources.size() * axis.targets.size();
      if (starts <= kMostStarts) found.push_back(method);
    }
  return found;
}

// Larger transforms round worse than smaller ones, and those worse than a direct convolution, so
// each must win by a margin.
double margin(const simd::Transforms& loops) {
  if (loops.taps == 1) return 1.05;
  return loops.axes == 2 && loops.side > 4 ? 1.2 : 1.15;
}

// In bytes. Many pieces of many channels, on each of many threads, could take far more.
double most_scratch(const Conv& c) {
  const double operands = 4.0 * (product(c.x) + product(c.y)) + 8.0 * product(c.w);
  return sizeof(float) * operands + (8.0 + c.device.threads) * (8 << 20);
}

}  // namespace

std::optional<Offer> winograd_conv(const Conv& c) {
  const Sliding window = merged(c.window);
  if (window.rank() > 3 || c.groups != 1 || c.suits_amx() || machine().isa == simd::Isa::baseline ||
      (product(window.kernel) == 1 && product(window.stride) == 1))
    return std::nullopt;
  // Its products would have a row or two. The general kernel was timed as up to twice as fast.
  if (c.direction == Direction::weights && c.in_channels == 1) return std::nullopt;
  for (size_t i = 0; i < window.rank(); ++i)
    if (std::min(window.stride[i], window.dilation[i]) > 1 || window.stride[i] > 8 ||
        window.kernel[i] > 1024)
      return std::nullopt;

  const std::vector<Method> all = methods(window, c.direction == Direction::data);
  const int forced = c.device.forced_winograd;
  std::multimap<double, const Method*> by_price;
  for (size_t i = 0; i < all.size(); ++i)
    if (forced <= 0 || i == forced % all.size())
      by_price.emplace(margin(all[i].loops) * cost(c, all[i]), &all[i]);
  for (const auto& [price, method] : by_price)
    if (const Kernel kernel = make(c, *method); forced > 0 || kernel.scratch <= most_scratch(c))
      return Offer{price, c.stored(c.x, c.x_format), c.stored(c.y, c.y_format), c.own_form(),
                   [kernel] { return kernel; }};
  return std::nullopt;
}

}  // namespace kancil
