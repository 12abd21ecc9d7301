#include "runtime/program.h"

#include <utility>

namespace kancil {
namespace {

// The host may keep what it is given, so it gets copies rather than places in the arena.
void call_host(const Step& step, size_t index, const Call& call, const Program::Host& host) {
  std::vector<Array> inputs;
  for (const Layout& layout : step.kernel->inputs) {
    const void* source = call.inputs[inputs.size()];
    copy_bytes(inputs.emplace_back(step.device->allocate(layout)).buffer.get(), source,
               layout.bytes());
  }
  const std::vector<Array> outputs = host(index, std::move(inputs));
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (outputs.at(i).layout != step.kernel->outputs[i]) fail("a host step changed its layout");
    copy_bytes(call.outputs[i], outputs[i].buffer.get(), outputs[i].layout.bytes());
  }
}

}  // namespace

std::vector<Array> Program::replay(const std::vector<Array>& given, const Host& host,
                                   std::vector<double>* clock) const {
  // Results outlive the arena. Taking them first leaves its pages in one piece for the next call.
  std::vector<Array> made;
  for (const Layout& layout : results) made.push_back(device->allocate(layout));
  const Buffer memory = device->pool->take(arena);
  std::vector<std::byte*> regions = {memory.get()};
  for (const auto* arrays : {&given, &std::as_const(made)})
    for (const Array& array : *arrays) regions.push_back(array.buffer.get());

  std::optional<Session> session;
  std::vector<void*> pointers;
  if (clock) clock->push_back(omp_get_wtime());
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    if (i == 0 || step.device != steps[i - 1].device) session.emplace(*step.device);
    pointers.clear();
    for (const auto* places : {&step.inputs, &step.outputs})
      for (const Place& place : *places) pointers.push_back(regions[place.region] + place.offset);
    const Call call{pointers.data(), pointers.data() + step.inputs.size(),
                    memory.get() + step.scratch, session->stream};
    step.kernel->run ? step.kernel->run(call) : call_host(step, i, call, host);
    if (clock) clock->push_back(omp_get_wtime());
  }
  return made;
}

}  // namespace kancil
