#include "core/seats.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>

#include "core/fork.h"

namespace kancil {
namespace {

struct Room {
  std::vector<std::vector<int>> seats;
  std::vector<int> users;
};

std::shared_ptr<Room> room;
std::atomic<int> rooms = 0;  // how many there have been

// The seats of one thread's team, which are free again when that thread ends.
struct Claim {
  std::shared_ptr<Room> in;
  int number = 0;
  std::vector<size_t> seats;

  void renew(size_t threads) {
    std::lock_guard lock(bookkeeping());
    give_up();
    in = room;
    number = rooms;
    const size_t count = in->seats.size();
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (omp_get_proc_bind() == omp_proc_bind_spread)
      std::ranges::stable_partition(order, [&](size_t i) { return i * threads % count < threads; });
    std::ranges::stable_sort(order, {}, [&](size_t i) { return in->users[i]; });
    for (size_t i = 0; i < threads; ++i) ++in->users[seats.emplace_back(order[i % count])];
  }

  void give_up() {
    for (size_t seat : seats) --in->users[seat];
    seats.clear();
  }

  ~Claim() {
    std::lock_guard lock(bookkeeping());
    give_up();
  }
};

void sit(const Claim& claim, int thread) {
  thread_local std::pair<int, size_t> taken;
  const std::pair wanted(claim.number, claim.seats[thread]);
  if (taken == wanted) return;
  taken = wanted;
  cpu_set_t cpus[8] = {};  // Linux has at most 8,192
  for (int cpu : claim.in->seats[wanted.second]) CPU_SET_S(cpu, sizeof cpus, cpus);
  sched_setaffinity(0, sizeof cpus, cpus);
}

}  // namespace

std::vector<int> openmp_cpus() {
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t start = cpus.size();
    cpus.resize(start + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + start);
  }
  return cpus;
}

void set_seats(std::vector<std::vector<int>> seats) {
  std::lock_guard lock(bookkeeping());
  if (seats.empty() || (room && room->seats == seats)) return;
  room = std::make_shared<Room>(Room{seats, std::vector<int>(seats.size())});
  ++rooms;
}

void seat_team() {
  if (!rooms) return;
  thread_local Claim own;
  const size_t threads = omp_get_max_threads();
  if (own.number != rooms || own.seats.size() != threads) own.renew(threads);
  // Every time, since OpenMP replaces workers after a fork, or after anyone's smaller team.
  const Claim& claim = own;
#pragma omp parallel
  sit(claim, omp_get_thread_num());
}

}  // namespace kancil
