// Work split over the session's threads. Bodies must not throw.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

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

// Calls body(task, thread) for each task.
template <class Body>
void parallel_for(int64_t tasks, int64_t work_per_task, Body body) {
  parallel_ranges(tasks, work_per_task, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t task = begin; task < end; ++task) body(task, thread);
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
