#include "core/pool.h"

#include <sys/mman.h>

#include <cstdlib>
#include <fstream>

#include "core/error.h"
#include "core/fork.h"
#include "core/layout.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace kancil {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kSlack = 192;            // some oneDNN kernels read a vector past a buffer's end
constexpr size_t kSegment = 4096 * kMiB;  // address space only: pages arrive when first written
constexpr int64_t kReserve = 64 * kMiB;   // for the rest of the process, and growth between checks

// The number after a word in a file.
std::optional<int64_t> read_field(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != name) continue;
  int64_t value;
  return file >> value ? std::optional(value) : std::nullopt;
}

std::vector<MemoryLimit> limits;

// Linux grants any mapping and kills the process once it is used, so ask before using more.
void require_available(size_t fresh, size_t bytes) {
  const auto require = [&](int64_t available, const char* where) {
    if (static_cast<int64_t>(fresh) > available)
      fail<OutOfMemory>("cannot allocate ", bytes / kMiB, " MiB: only ",
                        std::max<int64_t>(available, 0) / kMiB, " MiB of memory is available",
                        where);
  };
  if (const auto kib = read_field("/proc/meminfo", "MemAvailable:")) require(*kib * 1024, "");
  for (const auto& [limit, file, field] : limits)
    if (const auto used = read_field(file, field))
      require(limit - *used - kReserve, " in this cgroup");
}

}  // namespace

void set_memory_limits(std::vector<MemoryLimit> given) {
  std::lock_guard lock(bookkeeping());
  limits = std::move(given);
}

Pool::~Pool() {
  for (const auto& [start, segment] : segments_) munmap(start, segment.size);
}

#ifdef __SANITIZE_ADDRESS__
// ASan sees no borders inside a pool, so each buffer comes from its own heap. The slack is out of
// bounds for our code; oneDNN's is not checked.
Buffer Pool::take(size_t wanted) {
  const size_t bytes = round_up(wanted, 64) + kSlack;
  if (bytes > 16 * kMiB) require_available(bytes, bytes);
  auto* start = static_cast<std::byte*>(std::aligned_alloc(64, bytes));
  ASAN_POISON_MEMORY_REGION(start + wanted, bytes - wanted);
  std::lock_guard lock(bookkeeping());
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
  if (holes_by_size_.empty() || holes_by_size_.rbegin()->first < bytes) grow(bytes);
  const auto [size, start] = *holes_by_size_.lower_bound({bytes, nullptr});
  auto& [base, segment] = *std::prev(segments_.upper_bound(start));
  const size_t end = start + bytes - base;
  if (end > segment.touched) {
    if (end / (16 * kMiB) != segment.touched / (16 * kMiB))
      require_available(end - segment.touched, bytes);
    segment.touched = end;
  }
  remove_hole(start);
  if (size > bytes) add_hole(start + bytes, size - bytes);
  usage_.live_bytes += bytes;
  ++usage_.allocations;
  lock.unlock();
  return Buffer(start,
                [pool = shared_from_this(), bytes](std::byte* p) { pool->release(p, bytes); });
}
#endif

void Pool::grow(size_t bytes) {
  require_available(bytes, bytes);
  // The second size serves a process whose address space is limited.
  for (size_t size : {std::max(kSegment, 4 * bytes), bytes + 2 * kMiB}) {
    size = round_up(size, 2 * kMiB);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) continue;
    madvise(start, size, MADV_HUGEPAGE);
    segments_[static_cast<std::byte*>(start)] = {size, 0};
    // The spare tail keeps the holes of adjacent segments from merging.
    add_hole(static_cast<std::byte*>(start), size - 64);
    return;
  }
  fail<OutOfMemory>("cannot allocate ", bytes / kMiB, " MiB: the system refused to map it");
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
  for (const auto& [start, bytes] : holes_) {
    auto& [base, segment] = *std::prev(segments_.upper_bound(start));
    const size_t begin = round_up(start - base, 4096), end = (start - base + bytes) / 4096 * 4096;
    if (begin < end) madvise(base + begin, end - begin, MADV_DONTNEED);
    if (start + bytes + 64 == base + segment.size) segment.touched = start - base;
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
