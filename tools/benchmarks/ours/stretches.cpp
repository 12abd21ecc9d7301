// Preloaded by `tools/bench scaling`. It notes the CPU time that each thread spends between one
// meeting of its OpenMP team and the next, so a team of any size can be timed on a single core.
#include <dlfcn.h>
#include <omp.h>
#include <sys/mman.h>
#include <time.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string_view>
#include <vector>

#define ORIGINAL(name) static const auto original = (decltype(&name))dlsym(RTLD_NEXT, #name)

namespace {

// The stretches of a phase could run side by side, and the next phase must wait for them all.
struct Stretch {
  int32_t phase, thread;
  double seconds;
};

constexpr int kSerial = -1;  // in place of a thread, outside parallel regions
constexpr int kWaking = -2;  // marks the start of a region

std::mutex noting;
std::vector<Stretch> noted, taken;
int phases = 0;

struct Region {
  void (*body)(void*);
  void* data;
  int phase;
} region;

thread_local double since;
thread_local int phase;

double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

void resume() { since = cpu_seconds(); }

void note(int thread) {
  const double seconds = cpu_seconds() - since;
  const std::lock_guard lock(noting);
  if (thread == kSerial) phase = phases;
  noted.push_back({phase++, thread, seconds});
  phases = std::max(phases, phase);
}

void open_region(void (*body)(void*), void* data) {
  note(kSerial);
  region = {body, data, phases};
  noted.push_back({phases, kWaking, 0});
}

void member(void*) {
  phase = region.phase;
  resume();
  region.body(region.data);
  note(omp_get_thread_num());
}

// Stands in for oneDNN's own barrier, whose spinning would count as work.
void sleeping_barrier(size_t* arrivals, size_t threads) {
  if (threads <= 1) return;
  note(omp_get_thread_num());
  {
    static std::condition_variable arrived;
    std::unique_lock lock(noting);
    const size_t round = (*arrivals)++ / threads;
    if (*arrivals % threads == 0) arrived.notify_all();
    arrived.wait(lock, [&] { return *arrivals / threads > round; });
  }
  resume();
}

// oneDNN generates it as a function that compares its second argument with 1, and soon adds
// atomically to what the first points at.
bool is_spinning_barrier(std::string_view code) {
  return code.starts_with("\x48\x83\xfe\x01") && code.find("\xf0\x48\x0f\xc1\x07") != code.npos;
}

}  // namespace

extern "C" {

// Hands over what was noted since the last call. It lasts until the next.
const Stretch* take_stretches(size_t* count) {
  note(kSerial);
  taken = noted;
  noted.clear();
  phases = 0;
  *count = taken.size();
  resume();
  return taken.data();
}

// A profile's clock, which here counts phases.
double omp_get_wtime() noexcept {
  note(kSerial);
  resume();
  return phases;
}

// Nested regions have one thread, and belong to the stretch around them.
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  ORIGINAL(GOMP_parallel);
  if (omp_get_level() > 0) return original(body, data, threads, flags);
  open_region(body, data);
  original(member, nullptr, threads, flags);
  resume();
}

void GOMP_parallel_start(void (*body)(void*), void* data, unsigned threads) {
  ORIGINAL(GOMP_parallel_start);
  if (omp_get_level() > 0) return original(body, data, threads);
  open_region(body, data);
  original(member, nullptr, threads);
  phase = region.phase;
  resume();
}

void GOMP_parallel_end() {
  ORIGINAL(GOMP_parallel_end);
  if (omp_get_level() > 1) return original();
  note(0);
  original();
  resume();
}

void GOMP_barrier() {
  ORIGINAL(GOMP_barrier);
  if (omp_get_level() != 1) return original();
  note(omp_get_thread_num());
  original();
  resume();
}

// Generated code passes through here as it becomes executable.
int mprotect(void* address, size_t bytes, int access) noexcept {
  ORIGINAL(mprotect);
  char* const code = static_cast<char*>(address);
  if (access & PROT_EXEC && original(address, bytes, PROT_READ | PROT_WRITE) == 0 &&
      is_spinning_barrier({code, 32})) {
    const auto target = &sleeping_barrier;
    std::memcpy(code, "\x48\xb8", 2);  // mov rax, target
    std::memcpy(code + 2, &target, 8);
    std::memcpy(code + 10, "\xff\xe0", 2);  // jmp rax
  }
  return original(address, bytes, access);
}

}  // extern "C"
