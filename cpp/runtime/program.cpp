#include "runtime/program.h"

#include <cmath>
#include <utility>

namespace kancil {
namespace {

// The host may keep what it is given, so it gets copies rather than places in the arena.
std::vector<Array> copy_inputs(const Step& step, void* const* sources) {
  const Session session(*step.device);
  std::vector<Array> inputs;
  for (const Layout& layout : step.kernel->inputs)
    copy_bytes(inputs.emplace_back(step.device->allocate(layout)).buffer.get(), *sources++,
               layout.bytes());
  return inputs;
}

void copy_outputs(const Step& step, const std::vector<Array>& outputs, void* const* targets) {
  const Session session(*step.device);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (outputs.at(i).layout != step.kernel->outputs[i]) fail("a host step changed its layout");
    copy_bytes(targets[i], outputs[i].buffer.get(), outputs[i].layout.bytes());
  }
}

}  // namespace

std::vector<Array> Program::replay(const std::vector<Array>& given, const Host& host,
                                   std::vector<double>* clock, Pause* pause) const {
  const auto is_kernel = [](const Step& step) { return bool(step.kernel->run); };
  const bool resumes = pause && pause->arena;
  const size_t first = resumes ? pause->step : 0;
  // Results outlive the arena. Taking them first leaves its pages in one piece for the next call.
  std::vector<Array> made;
  if (!pause || std::all_of(steps.begin() + first + resumes, steps.end(), is_kernel))
    for (const Layout& layout : results) made.push_back(device->allocate(layout));
  const Buffer memory = resumes ? std::move(pause->arena) : device->pool->take(arena);
  std::vector<std::byte*> regions = {memory.get()};
  for (const auto* arrays : {&given, &std::as_const(made)})
    for (const Array& array : *arrays) regions.push_back(array.buffer.get());

  std::vector<void*> pointers;
  const auto locate = [&](const std::vector<Place>& places, std::vector<void*>& pointers) {
    for (const Place& place : places) pointers.push_back(regions.at(place.region) + place.offset);
  };
  const auto bind = [&](const Step& step, std::vector<void*>& pointers) {
    pointers.clear(), locate(step.inputs, pointers), locate(step.outputs, pointers);
    return pointers.data() + step.inputs.size();
  };
  const auto tick = [&] {
    if (clock) clock->push_back(omp_get_wtime());
  };
  // Kernels may take shortcuts only if starting again would repeat no effect.
  bool hasty = std::ranges::count(written, true) == 0 && std::ranges::all_of(steps, is_kernel);
  bool spoiled = false;
  auto crew = std::ranges::lower_bound(crews, first, {}, &Crew::first);
  tick();
  for (auto step = steps.begin() + first; step != steps.end();) {
    if (!step->kernel->run) {
      const size_t index = step - steps.begin();
      std::vector<Array> inputs;
      pointers.clear(), locate(step->inputs, pointers);
      const bool arrives = !resumes || index != first;
      if (arrives) inputs = copy_inputs(*step, pointers.data());
      const std::vector<Array> answer = host(index, std::move(inputs));
      if (pause && arrives) return *pause = {memory, index}, made;
      copy_outputs(*step, answer, bind(*step, pointers));
      ++step, tick();
      continue;
    }
    // One session serves a run of kernels. It ends before a host step, whose code is the caller's.
    const Device* owner = step->device.get();
    Session session(*owner);
    const TeamFlush flush;
    const auto run = [&](const Step& step, std::vector<void*>& pointers) {
      void* const* outputs = bind(step, pointers);
      step.kernel->run({pointers.data(), outputs, memory.get() + step.scratch, session.stream,
                        hasty ? &spoiled : nullptr});
    };
    while (step != steps.end() && step->kernel->run && step->device.get() == owner && !spoiled) {
      if (crew == crews.end() || &steps[crew->first] != &*step) {
        run(*step++, pointers), tick();
        continue;
      }
      crew->run([&](size_t i) {
        thread_local std::vector<void*> own;
        run(steps[i], own);
      });
      if (clock)
        for (const double start = clock->back(), end = omp_get_wtime();
             double share : crew->progress)
          clock->push_back(std::lerp(start, end, share));
      step = steps.begin() + crew++->end;
    }
    if (!spoiled) continue;
    step = steps.begin(), hasty = spoiled = false;
    if (clock) clock->resize(1);
  }
  return made;
}

}  // namespace kancil
