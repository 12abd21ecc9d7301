#include "core/pool.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "core/error.h"
#include "core/fork.h"
#include "core/headroom.h"
#include "core/layout.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace kancil {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kSlack = 192;            // some oneDNN kernels read a vector past a buffer's end
constexpr size_t kSegment = 4096 * kMiB;  // address space only: pages arrive when first written
constexpr size_t kChecked = 16 * kMiB;    // the pool asks for room once in so many fresh bytes
constexpr size_t kTiB = kMiB * kMiB;
constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kTail = 64;  // spare, so that the holes of adjacent segments do not merge

// At `wanted` if that is free, or else anywhere. Null if the system refuses.
std::byte* map_pages(std::byte* wanted, size_t bytes) {
  void* start = mmap(wanted, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(start);
}

bool address_space_is_free() {
  return std::ranges::all_of(std::array{RLIMIT_AS, RLIMIT_DATA}, [](auto resource) {
    rlimit limit;
    return getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY;
  });
}

// Linux fills addresses from both ends, so those from 16 to 80 TiB are almost certainly unused.
std::byte* lonely_address() {
  uint64_t random = 0;
  while (getrandom(&random, sizeof random, 0) < 0 && errno == EINTR) continue;
  return reinterpret_cast<std::byte*>(16 * kTiB + random % (64 * kTiB) / kHugePage * kHugePage);
}

[[noreturn]] void refuse(size_t bytes) {
  fail<OutOfMemory>("cannot allocate ", bytes / kMiB, " MiB: the system refused to map it",
                    address_space_is_free() ? "" : " (see ulimit -v and -d)");
}

}  // namespace

Pool::~Pool() {
  for (const auto& [start, segment] : segments_) munmap(start, segment.mapped);
}

#ifdef __SANITIZE_ADDRESS__
// ASan sees no borders inside a pool, so each buffer comes from its own heap. The slack is out of
// bounds for our code; oneDNN's is not checked.
Buffer Pool::take(size_t wanted) {
  const size_t bytes = round_up(wanted, 64) + kSlack;
  std::lock_guard lock(bookkeeping());
  if (bytes > kChecked) require_available(bytes, bytes);
  auto* start = static_cast<std::byte*>(std::aligned_alloc(64, bytes));
  ASAN_POISON_MEMORY_REGION(start + wanted, bytes - wanted);
  usage_.live_bytes += bytes;
  ++usage_.allocations;
  return Buffer(start, [pool = shared_from_this(), bytes](std::byte* p) {
    std::free(p);
    std::lock_guard lock(bookkeeping());
    pool->usage_.live_bytes -= bytes;
  });
}
#else
Buffer Pool::take(size_t bytes) {
  if (guarded_) return guarded_buffer(bytes, kSlack);
  bytes = round_up(bytes, 64) + kSlack;
  std::unique_lock lock(bookkeeping());
  std::byte* start = nullptr;
  while (!start) start = find_room(bytes);
  const size_t size = holes_.at(start);
  remove_hole(start);
  if (size > bytes) add_hole(start + bytes, size - bytes);
  usage_.live_bytes += bytes;
  ++usage_.allocations;
  lock.unlock();
  return Buffer(start,
                [pool = shared_from_this(), bytes](std::byte* p) { pool->release(p, bytes); });
}
#endif

std::byte* Pool::find_room(size_t bytes) {
  if (holes_by_size_.empty() || holes_by_size_.rbegin()->first < bytes) add_segment(bytes);
  std::byte* const start = holes_by_size_.lower_bound({bytes, nullptr})->second;
  auto& [base, segment] = *std::prev(segments_.upper_bound(start));
  const size_t end = start + bytes - base;
  reuse_trimmed(start, bytes);
  if (end <= segment.touched) return start;
  if (end / kChecked != segment.touched / kChecked) require_available(end - segment.touched, bytes);
  if (end + kTail > segment.mapped) {
    const size_t more = round_up(end + kTail, kHugePage) - segment.mapped;
    std::byte* const added = map_pages(base + segment.mapped, more);
    if (!added) refuse(bytes);
    if (added != base + segment.mapped) {
      munmap(added, more);
      seal(base, segment);
      return nullptr;
    }
    segment.mapped += more;
  }
  segment.touched = end;
  return start;
}

// A buffer begins where a hole does, so it eats a trimmed range from the front.
void Pool::reuse_trimmed(std::byte* start, size_t bytes) {
  for (auto range = trimmed_.lower_bound(start);
       range != trimmed_.end() && range->first < start + bytes;) {
    const auto [first, size] = *range;
    const size_t used = std::min<size_t>(size, start + bytes - first);
    if (size / kChecked != (size - used) / kChecked) require_available(used, bytes);
    range = trimmed_.erase(range);
    if (size - used >= kChecked) trimmed_[first + used] = size - used;
  }
}

// Where address space is rationed, a segment is mapped only as far as it is used.
void Pool::add_segment(size_t bytes) {
  require_available(bytes, bytes);
  for (auto& [base, segment] : segments_) seal(base, segment);
  Segment segment{.size = static_cast<size_t>(round_up(std::max(kSegment, 4 * bytes), kHugePage))};
  std::byte* start = address_space_is_free() ? map_pages(nullptr, segment.size) : nullptr;
  segment.mapped = segment.size;
  if (!start) {
    segment = {.size = std::max(kTiB, segment.size),
               .mapped = static_cast<size_t>(round_up(bytes + kTail, kHugePage)),
               .lazy = true};
    start = map_pages(lonely_address(), segment.mapped);
  }
  if (!start) refuse(bytes);
  if (const auto next = segments_.upper_bound(start); next != segments_.end())
    segment.size = std::min<size_t>(segment.size, next->first - start);
  segments_[start] = segment;
  add_hole(start, segment.size - kTail);
}

void Pool::seal(std::byte* base, Segment& segment) {
  if (segment.mapped == segment.size) return;
  std::byte* const last = std::prev(holes_.lower_bound(base + segment.mapped))->first;
  remove_hole(last);
  segment.size = segment.mapped;
  segment.lazy = false;
  if (const size_t left = base + segment.size - kTail - last) add_hole(last, left);
}

void Pool::release(std::byte* start, size_t bytes) {
  std::lock_guard lock(bookkeeping());
  usage_.live_bytes -= bytes;
  if (auto next = holes_.find(start + bytes); next != holes_.end()) {
    bytes += next->second;
    remove_hole(next->first);
  }
  if (auto next = holes_.lower_bound(start); next != holes_.begin()) {
    if (const auto [before, size] = *std::prev(next); before + size == start) {
      remove_hole(before);
      start = before;
      bytes += size;
    }
  }
  add_hole(start, bytes);
}

void Pool::trim() {
  std::lock_guard lock(bookkeeping());
  trimmed_.clear();
  for (const auto& [start, bytes] : holes_) {
    auto& [base, segment] = *std::prev(segments_.upper_bound(start));
    const size_t offset = start - base;
    if (offset + bytes + kTail == segment.size) {
      segment.touched = offset;
      const size_t kept = round_up(offset + kTail, kHugePage);
      if (segment.lazy && kept < segment.mapped && !munmap(base + kept, segment.mapped - kept))
        segment.mapped = kept;
    } else if (bytes >= kChecked) {
      trimmed_[start] = bytes;
    }
    const size_t begin = round_up(offset, 4096);
    const size_t end = std::min((offset + bytes) / 4096 * 4096, segment.mapped);
    if (begin < end) madvise(base + begin, end - begin, MADV_DONTNEED);
  }
}

Pool::Usage Pool::usage() {
  std::lock_guard lock(bookkeeping());
  return usage_;
}

void Pool::add_hole(std::byte* start, size_t bytes) {
  holes_[start] = bytes;
  holes_by_size_.emplace(bytes, start);
}

void Pool::remove_hole(std::byte* start) {
  holes_by_size_.erase({holes_.at(start), start});
  holes_.erase(start);
}

}  // namespace kancil
