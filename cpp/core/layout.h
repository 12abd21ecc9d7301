// A tensor's logical shape, and where each element lies in memory.
#pragma once

#include <cstdint>
#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <string>
#include <vector>

namespace kancil {

using Shape = std::vector<int64_t>;
// How values are stored: f32, bf16 or s32; or u8 or s8, for float32 values that are the whole
// numbers of a quantized tensor. Their scales belong to the ops that read them.
using Type = dnnl::memory::data_type;
using Desc = dnnl::memory::desc;

int64_t product(const Shape& shape, size_t begin = 0, size_t end = DNNL_MAX_NDIMS);
Shape row_major_strides(const Shape& shape);
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Floats from one row of a tile to the next: an odd number of cache lines, so that a column spreads
// over the cache's sets. Python gives attention's kept weights the same.
constexpr int64_t pitch_of(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }
constexpr bool is_byte(Type type) { return type == Type::u8 || type == Type::s8; }
constexpr size_t size_of(Type type) { return is_byte(type) ? 1 : type == Type::bf16 ? 2 : 4; }

// The layouts of (N, C, spatial...) that our loops read. Blocked ones pad C with zeros.
enum class Format { plain, channels_last, blocked8, blocked16 };

// Every Format is a row-major (batch, blocks, positions, lanes), with C split over blocks and
// lanes.
struct Planes {
  int64_t batch, blocks, positions, lanes;
};
Planes planes(const Shape& shape, Format format);

// One axis of a Format in memory order, and the logical axis that it is all or part of.
struct Axis {
  size_t logical;
  int64_t extent;
};
std::vector<Axis> physical_axes(const Shape& shape, Format format);

// An axis of memory: one step along it is `step` in the row-major logical index.
struct Run {
  int64_t stride, step, extent;
  int64_t limit = 0;  // the real size of a padded dim
};

// Immutable and cheap to copy. Two layouts are equal when they put the same elements in the same
// bytes, however they were described.
class Layout {
 public:
  Layout(const Shape& shape, Type type = Type::f32, Format format = Format::plain);
  // The descriptor's dims may be any reshaping of `shape`, as grouped weights' are.
  Layout(const Shape& shape, const Desc& desc);
  // Strides are positive, and give each element a place of its own. Runs come in any order.
  static Layout strided(const Shape& shape, Type type, const Shape& strides);
  static Layout of_runs(const Shape& shape, Type type, std::vector<Run> runs);

  const Shape& shape() const { return data_->shape; }
  int64_t count() const { return product(shape()); }
  Type type() const { return data_->type; }
  bool half() const { return type() == Type::bf16; }
  const Desc& desc() const { return data_->desc; }  // with gaps, it may be one that `is_zero`
  size_t bytes() const { return data_->bytes; }     // from the first element to the last
  int64_t stored() const { return bytes() / size_of(type()); }  // elements, padding included
  bool padded() const { return !gaps() && stored() != count(); }
  // Whether it is part of a larger tensor, whose other elements lie between its own.
  bool gaps() const { return data_->gaps; }
  // Each logical axis's stride in elements; none if an axis is blocked or padded. An axis of
  // extent 1 has the stride that would join it to the next.
  std::optional<Shape> strides() const;
  const std::vector<Run>& runs() const { return data_->runs; }  // outermost first
  bool plain() const { return data_->plain; }
  const std::string& key() const { return data_->key; }
  const std::string& logical_key() const { return data_->logical_key; }
  bool operator==(const Layout& other) const {
    return data_ == other.data_ || key() == other.key();
  }
  bool same_logical(const Layout& other) const {
    return data_ == other.data_ || logical_key() == other.logical_key();
  }

  bool is(Format format) const { return *this == Layout(shape(), type(), format); }
  // Plain if that matches, else the match with the widest blocks; none for packed weights, and
  // for most views.
  std::optional<Format> format() const;
  // This memory described with other dims, or a descriptor that `is_zero` if it cannot be.
  Desc desc_as(const Shape& dims) const;
  Layout with(Type type) const;  // plain, unless it has that type or a Format
  Layout compact() const;        // without gaps: in the same order if that is a Format, else plain
  std::string name() const;

  // Zeroes the padding channels of a blocked Format, as oneDNN requires of every tensor.
  void clear_padding(void* data) const;

 private:
  struct Data {
    Shape shape;
    Type type;
    Desc desc;
    std::vector<Run> runs;
    size_t bytes = 0;
    bool plain = true, gaps = false;
    std::string key = {}, logical_key = {};
  };
  explicit Layout(Data data);

  std::shared_ptr<const Data> data_;
};

}  // namespace kancil
