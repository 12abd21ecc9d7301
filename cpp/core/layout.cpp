#include "core/layout.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace kancil {
namespace {

using Tag = dnnl::memory::format_tag;

Desc describe(const Shape& shape, Type type, Format format) {
  const size_t rank = shape.size();
  if (format == Format::plain || rank < 2 || product(shape) == 0)
    return Desc({product(shape)}, type, Tag::a);
  const Shape dims = {shape[0], shape[1], product(shape, 2)};
  if (format == Format::channels_last) return Desc(dims, type, Tag::acb);
  return Desc(dims, type, format == Format::blocked8 ? Tag::aBc8b : Tag::aBc16b);
}

// From outermost to innermost, and joined wherever that keeps the order of elements.
std::vector<Run> merged(std::vector<Run> all) {
  std::erase_if(all, [](const Run& run) { return run.extent == 1; });
  std::ranges::sort(all, std::greater(), &Run::stride);
  std::vector<Run> runs;
  for (const Run& run : all) {
    if (!runs.empty() && !runs.back().limit && !run.limit &&
        runs.back().step == run.step * run.extent && runs.back().stride == run.stride * run.extent)
      runs.back() = {run.stride, run.step, run.extent * runs.back().extent};
    else
      runs.push_back(run);
  }
  return runs;
}

std::vector<Run> runs_of(const Desc& desc) {
  if (desc.get_size() == 0) return {};
  const Shape dims = desc.get_dims(), padded = desc.get_padded_dims(), strides = desc.get_strides();
  const Shape blocks = desc.get_inner_blks(), owners = desc.get_inner_idxs();
  Shape steps = row_major_strides(dims), extents = padded;
  std::vector<Run> all;
  const auto add = [&](size_t dim, int64_t stride, int64_t extent) {
    all.push_back({stride, steps[dim], extent, padded[dim] == dims[dim] ? 0 : dims[dim]});
    steps[dim] *= extent;
    extents[dim] /= extent;
  };
  for (size_t i = blocks.size(); i-- > 0;) add(owners[i], product(blocks, i + 1), blocks[i]);
  for (size_t dim = 0; dim < dims.size(); ++dim) add(dim, strides[dim], extents[dim]);
  return merged(all);
}

template <class T>
void append(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace

int64_t product(const Shape& shape, size_t begin, size_t end) {
  int64_t result = 1;
  for (size_t i = begin; i < shape.size() && i < end; ++i) result *= shape[i];
  return result;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) strides[i] = product(shape, i + 1);
  return strides;
}

Planes planes(const Shape& shape, Format format) {
  const int64_t lanes = format == Format::plain           ? 1
                        : format == Format::channels_last ? std::max<int64_t>(shape[1], 1)
                        : format == Format::blocked8      ? 8
                                                          : 16;
  return {shape[0], ceil_div(shape[1], lanes), product(shape, 2), lanes};
}

std::vector<Axis> physical_axes(const Shape& shape, Format format) {
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) axes.push_back({i, shape[i]});
  if (format == Format::plain) return axes;
  const Planes view = planes(shape, format);
  axes[1].extent = view.blocks;
  axes.push_back({1, view.lanes});
  return axes;
}

Layout::Layout(const Shape& shape, Type type, Format format)
    : Layout(shape, describe(shape, type, format)) {}

Layout::Layout(const Shape& shape, const Desc& desc)
    : Layout(Data{shape, desc.get_data_type(), desc, runs_of(desc)}) {}

Layout::Layout(Data data) {
  append(data.key, static_cast<char>(data.shape.size()));
  for (int64_t extent : data.shape) append(data.key, extent);
  data.logical_key = data.key;
  append(data.logical_key, data.type == Type::s32);
  append(data.key, static_cast<char>(data.type));
  append(data.key, static_cast<char>(data.runs.size()));
  int64_t places = 1, span = 1;
  for (const Run& run : data.runs) {
    append(data.key, run);
    places *= run.extent;
    span += (run.extent - 1) * run.stride;
    data.plain &= !run.limit && run.stride == run.step;
  }
  data.gaps = span != places;
  data.bytes = product(data.shape) ? span * size_of(data.type) : 0;
  data_ = std::make_shared<const Data>(std::move(data));
}

Layout Layout::strided(const Shape& shape, Type type, const Shape& strides) {
  std::vector<Run> runs;
  for (size_t i = 0; i < shape.size(); ++i)
    runs.push_back({strides.at(i), product(shape, i + 1), shape[i]});
  return of_runs(shape, type, runs);
}

Layout Layout::of_runs(const Shape& shape, Type type, std::vector<Run> runs) {
  if (product(shape) == 0) return {shape, type};
  Data data{shape, type, {}, merged(std::move(runs))};
  const Layout bare(data);
  if (const std::optional<Format> format = bare.format()) return {shape, type, *format};
  if (const std::optional<Shape> strides = bare.strides()) {
    data.desc = Desc(shape, type, *strides, true);
  } else {
    runs = data.runs;
    std::ranges::sort(runs, std::greater(), &Run::step);
    Shape dims, steps;
    for (const Run& run : runs) dims.push_back(run.extent), steps.push_back(run.stride);
    data.desc = Desc(dims, type, steps, true);
  }
  if (!data.desc) data.desc = Desc();  // oneDNN refuses some strides
  return Layout(std::move(data));
}

std::optional<Shape> Layout::strides() const {
  if (plain()) return row_major_strides(shape());
  if (padded()) return std::nullopt;
  Shape result(shape().size());
  int64_t step = 1, next = 1;
  for (size_t i = result.size(); i-- > 0; next = result[i] * shape()[i], step *= shape()[i]) {
    const auto run = std::ranges::find_if(runs(), [&](const Run& r) {
      return step % r.step == 0 && r.step * r.extent % (step * shape()[i]) == 0;
    });
    if (shape()[i] > 1 && run == runs().end()) return std::nullopt;
    result[i] = shape()[i] > 1 ? step / run->step * run->stride : next;
  }
  return result;
}

std::optional<Format> Layout::format() const {
  if (plain()) return Format::plain;
  if (gaps()) return std::nullopt;
  for (Format format : {Format::blocked16, Format::blocked8, Format::channels_last})
    if (is(format)) return format;
  return std::nullopt;
}

Desc Layout::desc_as(const Shape& dims) const {
  if (plain()) return Desc(dims, type(), row_major_strides(dims));
  if (desc().is_zero() || dims == desc().get_dims()) return desc();
  Desc other;
  if (desc().get_inner_nblks() == 0) {
    other = desc().reshape(dims, true);
  } else if (dims.size() >= 3 && dims.size() <= 5) {
    // oneDNN's reshape can put a block on the wrong axis, so only the Formats are described anew.
    static const Tag tags[2][3] = {{Tag::aBc8b, Tag::aBcd8b, Tag::aBcde8b},
                                   {Tag::aBc16b, Tag::aBcd16b, Tag::aBcde16b}};
    other = Desc(dims, type(), tags[desc().get_inner_blks()[0] == 16][dims.size() - 3]);
  }
  return other && Layout(shape(), other) == *this ? other : Desc();
}

Layout Layout::with(Type other) const {
  return other == type() ? *this : Layout(shape(), other, format().value_or(Format::plain));
}

Layout Layout::compact() const {
  if (!gaps()) return *this;
  std::vector<Run> closed = runs();
  int64_t stride = 1;
  for (auto run = closed.rbegin(); run != closed.rend(); stride *= run++->extent)
    run->stride = stride;
  return {shape(), type(), of_runs(shape(), type(), closed).format().value_or(Format::plain)};
}

std::string Layout::name() const {
  static const char* const names[] = {"plain", "channels_last", "blocked8", "blocked16"};
  const std::optional<Format> found = format();
  const std::string order = found ? names[static_cast<int>(*found)] : gaps() ? "strided" : "packed";
  return type() == Type::bf16 ? order + ":bf16" : is_byte(type()) ? order + ":int8" : order;
}

void Layout::clear_padding(void* data) const {
  if (!padded()) return;
  const Planes view =
      planes(shape(), desc().get_inner_blks()[0] == 8 ? Format::blocked8 : Format::blocked16);
  const size_t row = view.lanes * size_of(type()), used = shape()[1] % view.lanes * size_of(type());
#pragma omp parallel for collapse(2) if (view.batch * view.positions > 4096)
  for (int64_t n = 1; n <= view.batch; ++n)
    for (int64_t i = 0; i < view.positions; ++i)
      std::memset(
          static_cast<char*>(data) + ((n * view.blocks - 1) * view.positions + i) * row + used, 0,
          row - used);
}

}  // namespace kancil
