#include "kernels/chain.h"

#include "simd/simd.h"

namespace kancil {
namespace {

constexpr size_t kMostSliceBytes = 8 << 20, kMostOperands = 80;

struct Stage {
  Link link;
  size_t scratch;
  bool reread, outer;
};

// A tensor that never leaves the chain. Whichever slice a thread is on, it uses the memory of the
// slice with its own number, so the tensor is mostly never touched and the rest stays in cache.
struct Inner {
  size_t offset;
  int64_t slice_step;
};

}  // namespace

int64_t slices_of(const Layout& layout, int threads) {
  const std::optional<Format> format = layout.format();
  if (format != Format::blocked8 && format != Format::blocked16) return 0;
  const Planes view = planes(layout.shape(), *format);
  const bool balanced =
      view.blocks >= std::max(threads, 2) && 5 * view.blocks >= 4 * round_up(view.blocks, threads);
  const bool fits = layout.bytes() / view.blocks <= kMostSliceBytes;
  return balanced && fits && view.lanes == simd::lanes_of(simd::isa()) ? view.blocks : 0;
}

Kernel chain(const Device& device, const std::vector<Link>& links, size_t inputs, size_t outputs) {
  const int64_t slices = links.at(0).kernel->slices, threads = device.threads;
  Kernel whole{"kancil:chain", {}, {}};
  std::vector<Stage> stages;
  std::map<size_t, Layout> layouts;
  for (const auto& [kernel, operands] : links) {
    const size_t count = kernel->inputs.size();
    if (kernel->slices != slices || slices < threads || operands.size() > kMostOperands)
      fail("chain: ", kernel->implementation, " does not run in ", slices, " slices");
    for (size_t i = 0; i < operands.size(); ++i) {
      layouts.emplace(operands[i], i < count ? kernel->inputs[i] : kernel->outputs.at(i - count));
      for (Stage& earlier : stages)
        earlier.reread |= operands[i] == earlier.link.operands[earlier.link.kernel->inputs.size()];
    }
    const bool outer = std::max(operands[0], operands[1]) < inputs + outputs;
    stages.push_back({{kernel, operands}, whole.reserve<std::byte>(kernel->scratch), false, outer});
    whole.flops += kernel->flops;
  }
  std::vector<Inner> inner;
  for (size_t i = 0; i < layouts.size(); ++i) {
    const Layout& layout = layouts.at(i);
    if (i < inputs + outputs) {
      (i < inputs ? whole.inputs : whole.outputs).push_back(layout);
    } else if (layout.plain()) {
      inner.push_back({whole.reserve<std::byte>(layout.bytes()), 0});
    } else {
      const int64_t step = layout.bytes() / layout.shape()[0] / slices;
      inner.push_back({whole.reserve<std::byte>(layout.bytes() - (slices - threads) * step), step});
    }
  }
  whole.run = [=](const Call& call) {
    parallel_for(slices, kSerialWork, [&](int64_t index, int thread) {
      const auto address = [&](size_t operand) -> void* {
        if (operand < inputs) return call.inputs[operand];
        if (operand < inputs + outputs) return call.outputs[operand - inputs];
        const auto [offset, step] = inner[operand - inputs - outputs];
        // This may lie before the scratch memory, but the slice that is found from it does not.
        return reinterpret_cast<void*>(uintptr_t(call.scratch + offset) + (thread - index) * step);
      };
      for (const auto& [link, scratch, reread, outer] : stages) {
        void* pointers[kMostOperands];
        std::ranges::transform(link.operands, pointers, address);
        link.kernel->run_slice(
            {pointers, pointers + link.kernel->inputs.size(), call.scratch + scratch, call.stream},
            {index, thread, reread, outer});
      }
    });
  };
  return whole;
}

}  // namespace kancil
