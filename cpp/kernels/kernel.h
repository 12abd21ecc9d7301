// A kernel is an op prepared for fixed shapes and layouts. Eager calls and recorded programs run
// the same ones, all from the device's cache.
#pragma once

#include <functional>
#include <map>
#include <variant>

#include "core/device.h"
#include "core/error.h"
#include "core/parallel.h"
#include "kernels/expression.h"

namespace kancil {

// An op as Python asks for it: its family's name, its attributes, and the layouts wished for its
// outputs. A kernel may make others.
class Request {
 public:
  using Attribute = std::variant<std::string, std::vector<double>, Expression>;
  Request(std::string name, std::map<std::string, Attribute> attributes,
          std::vector<Layout> outputs);

  Request wishing(std::vector<Layout> others) const { return {name, attributes_, others}; }

  const std::string& text(const char* attribute) const;
  const std::vector<double>& numbers(const char* attribute) const;
  double number(const char* attribute) const { return numbers(attribute).at(0); }
  bool flag(const char* attribute) const { return number(attribute) != 0; }
  Shape integers(const char* attribute) const;
  const Expression* expression(const char* attribute) const;  // null if it has none

  const std::string name;
  const std::vector<Layout> outputs;
  const std::string& key() const { return key_; }

 private:
  std::map<std::string, Attribute> attributes_;
  std::string key_;
};

// The memory of one run.
struct Call {
  void* const* inputs;
  void* const* outputs;
  std::byte* scratch;
  dnnl::stream& stream;
  // If given, a kernel may take a shortcut that is wrong for NaN or infinity, and sets this when it
  // has met one. The caller must then start again without it, from inputs that nothing overwrote.
  bool* spoiled = nullptr;

  template <class T = float>
  const T* in(size_t i) const {
    return static_cast<const T*>(inputs[i]);
  }
  template <class T = float>
  T* out(size_t i) const {
    return static_cast<T*>(outputs[i]);
  }
  template <class T = float>
  T* temporary(size_t offset) const {
    return reinterpret_cast<T*>(scratch + offset);
  }
};

// One block of channels, of every sample, for one thread to compute.
struct Slice {
  int64_t index;
  int thread;
  bool reread;  // its first output will be read again at once
  bool outer;   // its inputs come from memory, where the next slice follows this one
};

// Immutable once made, and free of data pointers, so any number of threads may run one at once.
struct Kernel {
  std::string implementation;  // "kancil:<name>" or "onednn:<primitive>:<its implementation>"
  std::vector<Layout> inputs, outputs;
  // Without a function, the only output is the first input's memory under another layout.
  std::function<void(const Call&)> run = nullptr;
  // (an output, an input whose memory it can take), best first.
  std::vector<std::pair<size_t, size_t>> may_overwrite = {};
  size_t scratch = 0;
  double flops = 0;
  int64_t tasks = 0;  // the independent pieces of a normalization, or of Winograd's products
  // If set, input 1 must first go through this kernel, which a recorded step runs only once.
  std::shared_ptr<const Kernel> weight_transform = nullptr;
  bool fallible = false;  // it checks values, so running it can throw
  // If not 0, running each slice does the work of `run`, and touches only that slice's channels.
  int64_t slices = 0;
  std::function<void(const Call&, Slice)> run_slice = nullptr;
  // How it applies its op's epilogue, as epilogue.h describes.
  enum class Form { left_out, compiled, interpreted } epilogue = Form::left_out;

  // Adds room to the scratch memory, and returns its offset.
  template <class T = float>
  size_t reserve(int64_t count) {
    const size_t offset = scratch;
    scratch += round_up(count * sizeof(T), 64);
    return offset;
  }
};
// What a family of fused ops gives for a problem that its parts do better.
inline Kernel declined() { return {"", {}, {}}; }
using KernelPtr = std::shared_ptr<const Kernel>;

// An expression that comes with an op. Its operands follow the op's own inputs, and its extra
// results the op's own outputs.
struct Fusion {
  Expression expression;
  std::vector<Layout> operands;
  size_t first_input, first_output;
};

// `op` and `inputs` hold nothing of the expressions.
struct Problem {
  Device& device;
  const Request& op;
  std::vector<Layout> inputs;
  std::optional<Fusion> prologue = {}, epilogue = {};

  const Shape& shape(size_t i) const { return inputs[i].shape(); }
  const Shape& result() const { return op.outputs[0].shape(); }
};

// Registers a family of kernels. Its maker sees the real layouts of the first `leaders` inputs and
// plain ones for the rest, so one cache entry serves those however they arrive.
struct Family {
  static constexpr size_t kAll = SIZE_MAX;
  enum Takes : unsigned {
    kEmpty = 1,    // without it, the maker never sees an empty input, and the outputs are zeros
    kStrides = 2,  // without it, no input has gaps, and `op.outputs` are plain
    kBytes = 4     // without it, what is stored in bytes comes as float32
  };
  Family(const char* name, size_t leaders, Kernel (*make)(const Problem&), unsigned takes = 0);

  size_t leaders;
  Kernel (*make)(const Problem&);
  unsigned takes;
};
bool takes_strides(const Request& op);

// These need a Session. The caller converts the inputs to the layouts that the kernel lists.
KernelPtr prepare(Device& device, const Request& op, const std::vector<Layout>& inputs);
KernelPtr reorder(Device& device, const Layout& from, const Layout& to);

// The layout itself if it has a Format, else the plain one.
Layout unpacked(const Layout& layout);

// Whether a result would have left the cache before its reader came, and so is better written past
// it.
inline bool outgrows_cache(const Layout& layout) {
  return int64_t(layout.bytes()) >= machine().l3_share;
}

inline const void* advance(const void* data, int64_t elements, bool half) {
  return static_cast<const std::byte*>(data) + elements * (half ? 2 : 4);
}
inline void* advance(void* data, int64_t elements, bool half) {
  return static_cast<std::byte*>(data) + elements * (half ? 2 : 4);
}
void copy_bytes(void* to, const void* from, size_t bytes);
void zero_bytes(void* to, size_t bytes);
// to[i] = the sum of from[i] over `parts` arrays of `count`, in a fixed order.
void sum_parts(float* to, const float* from, int64_t parts, int64_t count);

}  // namespace kancil
