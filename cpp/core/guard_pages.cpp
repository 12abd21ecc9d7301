#include "core/guard_pages.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "core/layout.h"

namespace kancil {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kGuard = 256 * kPage;  // wide, since a stray access may be whole rows away
constexpr int kFill = 0xff;             // NaN in float32 and in bfloat16

bool untouched(const std::byte* begin, const std::byte* end) {
  return begin == end || (*begin == std::byte{kFill} && !memcmp(begin, begin + 1, end - begin - 1));
}

}  // namespace

bool wants_guard_pages() { return std::getenv("KANCIL_GUARD_PAGES"); }

std::shared_ptr<std::byte> guarded_buffer(size_t bytes, size_t slack) {
  static std::atomic<size_t> made = 0;
  const size_t padded = round_up(bytes + slack, 64), open = round_up(padded, kPage);
  constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;
  void* mapped = mmap(nullptr, open + 2 * kGuard, PROT_NONE, kPrivate, -1, 0);
  if (mapped == MAP_FAILED) fail<OutOfMemory>("cannot map ", bytes, " bytes between guard pages");
  std::byte* const first = static_cast<std::byte*>(mapped) + kGuard;
  if (mmap(first, open, PROT_READ | PROT_WRITE, kPrivate | MAP_FIXED | MAP_POPULATE, -1, 0) ==
      MAP_FAILED) {
    munmap(mapped, open + 2 * kGuard);
    fail<OutOfMemory>("cannot allocate ", bytes, " bytes between guard pages");
  }
  std::memset(first, kFill, open);
  // The parity has no short period, so an operand does not take the same side in every call.
  std::byte* const start = __builtin_parityl(made++) ? first : first + open - padded;
  return {start, [=](std::byte*) {
            if (!untouched(first, start) || !untouched(start + bytes, first + open)) {
              std::fprintf(stderr, "kancil: a kernel wrote outside a buffer of %zu bytes\n", bytes);
              std::abort();
            }
            munmap(mapped, open + 2 * kGuard);
          }};
}

}  // namespace kancil
