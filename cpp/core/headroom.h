// Linux grants any mapping and kills the process once it is used, so the pool asks before it grows.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace kancil {

// A cgroup's limit in bytes, and a file with the fields in it that add up to what is in use.
using MemoryLimit = std::tuple<int64_t, std::string, std::vector<std::string>>;
// `proc` is the folder of the kernel's other figures.
void set_memory_limits(std::string proc, std::vector<MemoryLimit> limits);

// By how many bytes the process may grow now.
int64_t available_memory();
// Throws unless there is room for the `fresh` bytes of a buffer of `bytes`. Needs `bookkeeping()`.
void require_available(size_t fresh, size_t bytes);

}  // namespace kancil
