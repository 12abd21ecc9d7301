// What keeps a forked child from hanging. Only the thread that forks lives on in the child.
#pragma once

#include <mutex>

namespace kancil {

// Guards every pool and cache. A fork waits for it, so the child never finds it taken.
std::mutex& bookkeeping();

// Marks the time that a thread spends computing. It throws in the child of a process that forked
// while another thread had one, since that thread's writes stopped half way.
class Computing {
 public:
  Computing();
  Computing(const Computing&) = delete;
  ~Computing();
};

}  // namespace kancil
