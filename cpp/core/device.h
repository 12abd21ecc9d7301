// A device: oneDNN's engine, a thread count, a memory pool and the cache of prepared kernels.
#pragma once

#include "core/cache.h"
#include "core/denormals.h"
#include "core/fork.h"
#include "core/layout.h"
#include "core/machine.h"
#include "core/pool.h"

namespace kancil {

struct Kernel;

// A tensor's storage. Several may share a buffer, so writing needs `exclusive()`.
struct Array {
  Layout layout;
  Buffer buffer;
  uint64_t writes = 0;  // finished updates and replays, counted by the bindings
  bool exclusive() const { return buffer.use_count() == 1; }
};

class Device {
 public:
  Device(int threads, bool bf16, bool onednn_only, size_t cache_capacity);

  Array allocate(const Layout& layout) const { return {layout, pool->take(layout.bytes())}; }
  // The layout that this machine's convolutions use for an activation of this shape.
  Format preferred(const Shape& shape) const;

  const int threads;
  const Type compute_type;  // what convolutions and matrix products read
  const bool onednn_only;
  // For tests, from KANCIL_FORCE_WINOGRAD: if positive, it picks a transform whatever that costs.
  const int forced_winograd;
  const dnnl::engine engine;
  const std::shared_ptr<Pool> pool;
  Cache<Kernel> cache;

 private:
  Format native_;
};

// Gives the calling thread the device's OpenMP team and a stream until it ends. Kernels are made
// and run inside one: oneDNN plans for an exact team, and hangs or sums wrongly with a smaller one.
class Session {
 public:
  explicit Session(const Device& device);
  Session(const Session&) = delete;
  ~Session();

  dnnl::stream stream;

 private:
  Computing computing_;
  ThreadFlush flush_;
  int outer_threads_, outer_dynamic_;
};

}  // namespace kancil
