#include "runtime/eager.h"

namespace kancil {

Bound::Bound(Device& device, Session& session, KernelPtr kernel, std::vector<Array> inputs,
             const std::vector<bool>& disposable)
    : inputs_(std::move(inputs)) {
  std::vector<bool> spare = disposable;
  spare.resize(inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].layout == kernel->inputs[i]) continue;
    Bound conversion(device, session, reorder(device, inputs_[i].layout, kernel->inputs[i]),
                     {inputs_[i]});
    conversion.run(session);
    runs.push_back(conversion.runs.back());
    inputs_[i] = std::move(conversion.outputs[0]);
    spare[i] = true;
  }
  for (size_t i = 0; i < kernel->outputs.size(); ++i) {
    const auto donor = std::ranges::find_if(
        kernel->may_overwrite, [&](auto pair) { return pair.first == i && spare[pair.second]; });
    if (!kernel->run)
      outputs.push_back({kernel->outputs[i], inputs_[0].buffer});
    else if (donor != kernel->may_overwrite.end())
      outputs.push_back({kernel->outputs[i], inputs_[donor->second].buffer});
    else
      outputs.push_back(device.allocate(kernel->outputs[i]));
  }
  if (kernel->scratch) scratch_ = device.pool->take(kernel->scratch);
  runs.push_back({std::move(kernel), 0, 0});
}

void Bound::run(Session& session) {
  auto& [kernel, start, end] = runs.back();
  if (!kernel->run) return;
  std::vector<void*> pointers;
  for (const auto* arrays : {&inputs_, &outputs})
    for (const Array& array : *arrays) pointers.push_back(array.buffer.get());
  start = omp_get_wtime();
  kernel->run({pointers.data(), pointers.data() + inputs_.size(), scratch_.get(), session.stream});
  end = omp_get_wtime();
}

Array convert(Device& device, Session& session, const Array& array, const Layout& layout) {
  Bound conversion(device, session, reorder(device, array.layout, layout), {array});
  conversion.run(session);
  return conversion.outputs[0];
}

}  // namespace kancil
