// The memory behind tensors. Fresh pages cost more than many kernels, so freed ones are kept.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>

#include "core/guard_pages.h"

namespace kancil {

using Buffer = std::shared_ptr<std::byte>;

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
    // Its span of addresses, how much of that is mapped, and how much has been handed out.
    size_t size = 0, mapped = 0, touched = 0;
    bool lazy = false;  // whether `mapped` follows `touched`
  };
  // The start of a hole with that many mapped bytes, or null to try again.
  std::byte* find_room(size_t bytes);
  void reuse_trimmed(std::byte* start, size_t bytes);
  void add_segment(size_t bytes);
  // Ends a segment where its mapping ends.
  void seal(std::byte* base, Segment& segment);
  void release(std::byte* start, size_t bytes);
  void add_hole(std::byte* start, size_t bytes);
  void remove_hole(std::byte* start);

  std::map<std::byte*, Segment> segments_;
  std::map<std::byte*, size_t> holes_;
  std::map<std::byte*, size_t> trimmed_;  // large ranges below `touched` that have no pages
  std::set<std::pair<size_t, std::byte*>> holes_by_size_;
  Usage usage_{};
  const bool guarded_ = wants_guard_pages();  // then `usage_` counts nothing
};

}  // namespace kancil
