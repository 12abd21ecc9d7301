#include "core/headroom.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/fork.h"

namespace kancil {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kReserve = 64 * kMiB;  // for the rest of the process, and growth between checks

std::string proc_folder = "/proc";
std::vector<MemoryLimit> limits;

// The last number of each line, by the line's first word.
std::map<std::string, int64_t> read_fields(const std::string& path) {
  std::map<std::string, int64_t> fields;
  std::ifstream file(path);
  for (std::string line, name; std::getline(file, line);) {
    std::istringstream words(line);
    words >> name;
    for (int64_t value; words >> value;) fields[name] = value;
  }
  return fields;
}

// ZFS gives back its cache on demand, down to a floor, but MemAvailable leaves it out.
int64_t zfs_cache() {
  auto arc = read_fields(proc_folder + "/spl/kstat/zfs/arcstats");
  return std::max<int64_t>(arc["size"] - arc["c_min"], 0);
}

// The bytes left under the nearest bound, and what to say of that bound.
std::pair<int64_t, const char*> tightest() {
  std::pair<int64_t, const char*> least = {INT64_MAX, ""};
  if (auto machine = read_fields(proc_folder + "/meminfo"); machine.contains("MemAvailable:"))
    least.first = machine["MemAvailable:"] * 1024 + zfs_cache();
  for (const auto& [limit, file, names] : limits) {
    auto fields = read_fields(file);
    int64_t left = limit - kReserve;
    for (const std::string& name : names) left -= fields[name];
    if (left < least.first) least = {std::max<int64_t>(left, 0), " in this cgroup"};
  }
  return least;
}

}  // namespace

void set_memory_limits(std::string proc, std::vector<MemoryLimit> given) {
  std::lock_guard lock(bookkeeping());
  proc_folder = std::move(proc);
  limits = std::move(given);
}

int64_t available_memory() {
  std::lock_guard lock(bookkeeping());
  return tightest().first;
}

void require_available(size_t fresh, size_t bytes) {
  if (const auto [available, where] = tightest(); static_cast<int64_t>(fresh) > available)
    fail<OutOfMemory>("cannot allocate ", bytes / kMiB, " MiB: only ", available / kMiB,
                      " MiB of memory is available", where);
}

}  // namespace kancil
