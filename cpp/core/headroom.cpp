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

}  // namespace

void set_memory_limits(std::string proc, std::vector<MemoryLimit> given) {
  std::lock_guard lock(bookkeeping());
  proc_folder = std::move(proc);
  limits = std::move(given);
}

void require_available(size_t fresh, size_t bytes) {
  const auto require = [&](int64_t available, const char* where) {
    if (static_cast<int64_t>(fresh) > available)
      fail<OutOfMemory>("cannot allocate ", bytes / kMiB, " MiB: only ",
                        std::max<int64_t>(available, 0) / kMiB, " MiB of memory is available",
                        where);
  };
  if (auto machine = read_fields(proc_folder + "/meminfo"); machine.contains("MemAvailable:"))
    require(machine["MemAvailable:"] * 1024 + zfs_cache(), "");
  for (const auto& [limit, file, names] : limits) {
    auto fields = read_fields(file);
    int64_t used = 0;
    for (const std::string& name : names) used += fields[name];
    require(limit - used - kReserve, " in this cgroup");
  }
}

}  // namespace kancil
