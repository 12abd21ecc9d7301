// oneDNN's parallel regions, run on the session's whole team.
//
// GNU OpenMP ends the workers that a smaller team leaves out, and starts new ones for the next
// region. oneDNN often asks for a smaller team and has no setting against it, so its calls to
// OpenMP are redirected: the whole team is woken, and oneDNN sees only as many threads as it asked
// for.
#pragma once

#include <atomic>

namespace kancil {

// Holds for what the calling thread asks of oneDNN until it ends.
class WholeTeam {
 public:
  WholeTeam();
  WholeTeam(const WholeTeam&) = delete;
  ~WholeTeam();

  // False for a oneDNN that was not compiled for GNU OpenMP's interface. It runs as it is.
  static bool available();
  // Whether any of the threads has made a NaN, or given one to a minimum or a maximum. It needs
  // `available()`.
  bool met_invalid() const;

 private:
  friend struct Redirected;
  void (*body_)(void*);
  void* data_;
  int size_, level_;
  std::atomic<long> arrivals_;
  std::atomic<bool> invalid_ = false;
};

}  // namespace kancil
