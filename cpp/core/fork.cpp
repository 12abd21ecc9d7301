#include "core/fork.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>

#include "core/error.h"

namespace kancil {
namespace {

std::atomic<int> computing = 0;
thread_local int computing_here = 0;
bool interrupted = false;

// GNU OpenMP would wait for ever for workers that the child lacks, so they end before the fork.
// Each process starts new ones when it needs them.
void before_fork() {
  omp_pause_resource_all(omp_pause_hard);
  bookkeeping().lock();
}

void in_child() {
  interrupted |= computing > computing_here;
  bookkeeping().unlock();
}

const int registered = pthread_atfork(before_fork, [] { bookkeeping().unlock(); }, in_child);

}  // namespace

std::mutex& bookkeeping() {
  static std::mutex mutex;
  return mutex;
}

Computing::Computing() {
  if (interrupted)
    fail<std::runtime_error>(
        "this process was made by fork while another thread was computing, so its tensors may be "
        "half written: use multiprocessing's 'spawn' start method, or fork while the others wait");
  ++computing;
  ++computing_here;
}

Computing::~Computing() {
  --computing;
  --computing_here;
}

}  // namespace kancil
