// Buffers for tests, which end the process when a kernel strays outside them.
#pragma once

#include <cstddef>
#include <memory>

namespace kancil {

// Whether KANCIL_GUARD_PAGES is set.
bool wants_guard_pages();

// A 64-byte aligned buffer full of NaN, between two pages that cannot be touched. Buffers take
// turns to lie against the first page and, but for `slack` bytes that may be read, the second.
// Freeing one aborts if any byte between it and those pages has changed.
std::shared_ptr<std::byte> guarded_buffer(size_t bytes, size_t slack);

}  // namespace kancil
