// Work split over the session's threads. Bodies must not throw.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include "core/denormals.h"

namespace kancil {

// Below this many elements, waking the team costs more than it saves.
constexpr int64_t kSerialWork = 16384;

// Calls body(begin, end, thread) on one contiguous share of [0, tasks) per thread.
template <class Body>
void parallel_ranges(int64_t tasks, int64_t work_per_task, Body body) {
  if (tasks <= 1 || tasks * work_per_task <= kSerialWork) return body(int64_t{0}, tasks, 0);
  const unsigned rest = resting_mode;
#pragma omp parallel
  {
    const int team = omp_get_num_threads(), thread = omp_get_thread_num();
    const int64_t begin = tasks * thread / team, end = tasks * (thread + 1) / team;
    set_denormal_mode(kFlush);
    if (begin < end) body(begin, end, thread);
    if (thread > 0) set_denormal_mode(rest);
  }
}

// `tools/bench scaling` runs a team's threads in turn, so the first would do the others' work.
inline const int kMostHelped = std::getenv("KANCIL_NO_HELPING") ? 0 : 3;

struct alignas(128) TaskQueue {
  std::atomic<int64_t> next;
  int64_t end;
};

// The calling thread's, which it keeps from call to call.
inline TaskQueue* task_queues(size_t count) {
  thread_local std::vector<TaskQueue> queues;
  if (queues.size() < count) queues = std::vector<TaskQueue>(count);
  return queues.data();
}

// Calls body(task, thread) for each task. A thread works through its own share, then helps with the
// next few, since cores run at unequal speeds. So `thread` may choose scratch memory, but no
// result.
template <class Body>
void parallel_for(int64_t tasks, int64_t work_per_task, Body body) {
  const int64_t shares = std::min<int64_t>(tasks, omp_get_max_threads());
  if (shares <= 1 || tasks * work_per_task <= kSerialWork) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  TaskQueue* const queues = task_queues(shares);
  for (int64_t i = 0; i < shares; ++i) {
    queues[i].next.store(tasks * i / shares, std::memory_order_relaxed);
    queues[i].end = tasks * (i + 1) / shares;
  }
  parallel_ranges(shares, kSerialWork, [&](int64_t share, int64_t end, int thread) {
    for (int64_t i = share; i < std::min(end + kMostHelped, share + shares); ++i) {
      TaskQueue& queue = queues[i % shares];
      // Each claim waits for the stores before it, so the first ones take many tasks.
      for (int64_t left; (left = queue.end - queue.next.load(std::memory_order_relaxed)) > 0;) {
        const int64_t batch = std::max<int64_t>(left / 3, 1), first = queue.next.fetch_add(batch);
        for (int64_t task = first; task < std::min(first + batch, queue.end); ++task)
          body(task, thread);
      }
    }
  });
}

// Calls body(offset, count) on shares of a flat array that start on cache lines.
template <class Body>
void parallel_spans(int64_t elements, Body body) {
  parallel_ranges((elements + 63) / 64, 64, [&](int64_t begin, int64_t end, int) {
    body(begin * 64, std::min(end * 64, elements) - begin * 64);
  });
}

}  // namespace kancil
