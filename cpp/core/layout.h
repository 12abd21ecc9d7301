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
using Type = dnnl::memory::data_type;  // f32, bf16 or s32
using Desc = dnnl::memory::desc;

int64_t product(const Shape& shape, size_t begin = 0, size_t end = DNNL_MAX_NDIMS);
Shape row_major_strides(const Shape& shape);
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr size_t size_of(Type type) { return type == Type::bf16 ? 2 : 4; }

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

// Immutable and cheap to copy. Two layouts are equal when they put the same elements in the same
// bytes, however they were described.
class Layout {
 public:
  Layout(const Shape& shape, Type type = Type::f32, Format format = Format::plain);
  // The descriptor's dims may be any reshaping of `shape`, as grouped weights' are.
  Layout(const Shape& shape, const Desc& desc);

  const Shape& shape() const { return data_->shape; }
  int64_t count() const { return product(shape()); }
  Type type() const { return data_->desc.get_data_type(); }
  bool half() const { return type() == Type::bf16; }
  const Desc& desc() const { return data_->desc; }
  size_t bytes() const { return data_->bytes; }
  int64_t stored() const { return bytes() / size_of(type()); }  // elements, padding included
  bool padded() const { return stored() != count(); }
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
  // Plain if that matches, else the match with the widest blocks; none for packed weights.
  std::optional<Format> format() const;
  // This memory described with other dims, or a descriptor that `is_zero` if it cannot be.
  Desc desc_as(const Shape& dims) const;
  Layout with(Type type) const;
  std::string name() const;

  // Zeroes the padding channels of a blocked Format, as oneDNN requires of every tensor.
  void clear_padding(void* data) const;

 private:
  struct Data {
    Shape shape;
    Desc desc;
    size_t bytes;
    bool plain;
    std::string key, logical_key;
  };
  std::shared_ptr<const Data> data_;
};

}  // namespace kancil
