// Where OpenMP's threads sit when the user has asked to bind them. GNU OpenMP knows nothing of
// other ranks or other teams, and fills a core's hyperthreads before it goes to the next core.
#pragma once

#include <vector>

namespace kancil {

// The CPUs of OpenMP's places, in their order. None unless it binds threads.
std::vector<int> openmp_cpus();

// Each seat is the CPUs of one core.
void set_seats(std::vector<std::vector<int>> seats);

// Moves each thread of the caller's team to one of the least used seats, if any were set.
void seat_team();

}  // namespace kancil
