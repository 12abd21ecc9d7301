// Kernels treat denormal numbers as zero, since they take up to a hundred times longer. That mode
// belongs to a thread, and other libraries share ours, so each is put back afterwards.
#pragma once

#include <omp.h>
#include <xmmintrin.h>

namespace kancil {

constexpr unsigned kFlush = 0x8040;  // flush to zero, and denormals are zero

inline void set_denormal_mode(unsigned mode) { _mm_setcsr((_mm_getcsr() & ~kFlush) | mode); }

// The mode in which this thread's workers are left between parallel regions.
inline thread_local unsigned resting_mode = 0;

// Flushes on the calling thread until it ends.
class ThreadFlush {
 public:
  ThreadFlush() : before_(_mm_getcsr() & kFlush) {
    resting_mode = before_;
    set_denormal_mode(kFlush);
  }
  ThreadFlush(const ThreadFlush&) = delete;
  ~ThreadFlush() { set_denormal_mode(before_); }

 private:
  unsigned before_;
};

// Flushes on every worker until it ends, for parallel code that is not ours. It needs a
// ThreadFlush around it. Nesting is free.
class TeamFlush {
 public:
  TeamFlush() : before_(resting_mode) { rest_in(kFlush); }
  TeamFlush(const TeamFlush&) = delete;
  ~TeamFlush() { rest_in(before_); }

 private:
  static void rest_in(unsigned mode) {
    if (resting_mode == mode) return;
    resting_mode = mode;
#pragma omp parallel
    if (omp_get_thread_num() > 0) set_denormal_mode(mode);
  }

  unsigned before_;
};

}  // namespace kancil
