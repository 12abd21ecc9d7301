// The memory behind tensors. Fresh pages cost more than many kernels, so freed ones are kept.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "core/guard_pages.h"

namespace kancil {

using Buffer = std::shared_ptr<std::byte>;

// A cgroup's limit in bytes, and the file and the field in it that tell how many are in use.
using MemoryLimit = std::tuple<int64_t, std::string, std::string>;
void set_memory_limits(std::vector<MemoryLimit> limits);

// A best-fit heap whose free neighbours merge, so its size follows the peak of live bytes however
// the shapes vary. Buffers are 64-byte aligned and keep their pool alive. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  ~Pool();
  Buffer take(size_t bytes);
  // Gives every free page back to the system.
  void trim();

  struct Usage {
    size_t live_bytes, allocations;
  };
  Usage usage();

 private:
  struct Segment {
    size_t size, touched;  // address space, and how much of it has ever been handed out
  };
  void grow(size_t bytes);
  void release(std::byte* start, size_t bytes);
  void add_hole(std::byte* start, size_t bytes);
  void remove_hole(std::byte* start);

  std::map<std::byte*, Segment> segments_;
  std::map<std::byte*, size_t> holes_;
  std::set<std::pair<size_t, std::byte*>> holes_by_size_;
  Usage usage_{};
  const bool guarded_ = wants_guard_pages();  // then `usage_` counts nothing
};

}  // namespace kancil
