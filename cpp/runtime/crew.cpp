#include "runtime/crew.h"

#include <numeric>

#include "runtime/program.h"

namespace kancil {
namespace {

constexpr int kFewestThreads = 4;
constexpr size_t kMostSteps = 1024;  // each is compared with all the others
// Times, as the bytes that one thread would move meanwhile.
constexpr double kStart = 64 << 10, kRegion = 320 << 10;

bool is_update(const Program& program, const Step& step) {
  const Kernel& kernel = *step.kernel;
  const auto in_state = [&](const Place& place) {
    return place.region > 0 && place.region <= program.written.size();
  };
  return step.device->threads >= kFewestThreads && kernel.implementation.starts_with("kancil:") &&
         !kernel.fallible && !kernel.scratch && !kernel.flops &&
         std::ranges::all_of(step.outputs, in_state);
}

// An update writes only state, each tensor of which is a region.
bool disturbs(const Step& writer, const Step& other) {
  return std::ranges::any_of(writer.outputs, [&](const Place& place) {
    return std::ranges::count(other.inputs, place.region, &Place::region) ||
           std::ranges::count(other.outputs, place.region, &Place::region);
  });
}

double bytes_of(const Step& step) {
  double bytes = kStart;
  for (const auto* layouts : {&step.kernel->inputs, &step.kernel->outputs})
    for (const Layout& layout : *layouts) bytes += layout.bytes();
  return bytes;
}

// As many of the smallest steps run whole as saves the most time.
Crew crew_of(const std::vector<Step>& steps, size_t first, size_t end) {
  const auto bytes = [&](size_t i) { return bytes_of(steps[i]); };
  const int threads = steps[first].device->threads;
  std::vector<size_t> order(end - first);
  std::iota(order.begin(), order.end(), first);
  std::vector<double> progress;
  for (size_t i : order) progress.push_back(bytes(i) + (i > first ? progress.back() : 0));
  for (double& share : progress) share /= progress.back();

  std::ranges::stable_sort(order, {}, bytes);
  auto cut = order.begin();
  double sum = 0, in_turn = 0, most_saved = 0;
  for (auto next = order.begin(); next != order.end();) {
    const double own = bytes(*next++);
    sum += own, in_turn += std::min(own, own / threads + kRegion);
    if (const double saved = in_turn - (kRegion + own + sum / threads); saved > most_saved)
      most_saved = saved, cut = next;
  }
  return {first, end, {order.begin(), cut}, {cut, order.end()}, progress};
}

}  // namespace

std::vector<Crew> crews_of(const Program& program) {
  const std::vector<Step>& steps = program.steps;
  const auto joins = [&](size_t first, size_t next) {
    const Step& step = steps[next];
    return next - first < kMostSteps && is_update(program, step) &&
           std::all_of(
               &steps[first], &step,
               [&](const Step& other) {
                 return other.device == step.device && !disturbs(other, step) &&
                        !disturbs(step, other);
               });
  };
  std::vector<Crew> crews;
  for (size_t first = 0, end; first < steps.size(); first = std::max(end, first + 1)) {
    for (end = first; end < steps.size() && joins(first, end);) ++end;
    if (end - first < 2) continue;
    if (Crew crew = crew_of(steps, first, end); !crew.whole.empty()) crews.push_back(crew);
  }
  return crews;
}

void Crew::run(const std::function<void(size_t)>& run) const {
  for (size_t step : split) run(step);
  const int threads = omp_get_max_threads();
  parallel_for(threads, kSerialWork, [&](int64_t share, int) {
    omp_set_num_threads(1);  // until the region ends
    for (size_t i = share; i < whole.size(); i += threads) run(whole[i]);
  });
}

}  // namespace kancil
