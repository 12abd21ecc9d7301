#include "kernels/samples.h"

#include <numeric>

namespace kancil {
namespace {

constexpr size_t kMostOperands = 80;

Layout with_batch(const Layout& layout, int64_t batch) {
  Shape shape = layout.shape();
  shape[0] = batch;
  return {shape, layout.type(), layout.format().value_or(Format::plain)};
}

// A page keeps a core's prefetcher out of its neighbour's memory. The odd lines keep tensors out of
// each other's cache sets.
size_t apart(size_t bytes) { return round_up(bytes, 4096) + 4096 + 5 * 64; }

// Where a sample's operand lies: among the call's, or else in the scratch memory.
struct Place {
  bool given;
  size_t offset, per_sample, per_thread;
};

// An output of which each sample makes a copy.
struct Gathered {
  size_t output, copies, bytes;
  bool summed;
};

struct Stage {
  KernelPtr kernel;
  std::vector<size_t> operands;
};

}  // namespace

std::shared_ptr<PerSample> per_sample(Device& single, int threads, const Request& op,
                                      std::vector<Layout> inputs, const std::vector<Role>& roles) {
  const int64_t batch = inputs.at(0).shape().at(0);
  const size_t count = inputs.size();
  std::vector<Layout> outputs = op.outputs;
  for (size_t i = 0; i < roles.size(); ++i)
    if (Layout& x = i < count ? inputs[i] : outputs.at(i - count); roles[i] == Role::batched)
      x = with_batch(x, 1);
  const KernelPtr one = prepare(single, op.wishing(outputs), inputs);
  if (!one->implementation.starts_with("kancil:") || one->weight_transform || one->fallible ||
      one->inputs.size() + one->outputs.size() != roles.size())
    return nullptr;
  const auto kernel = std::make_shared<PerSample>(*one, one, roles);
  for (size_t i = 0; i < roles.size(); ++i) {
    Layout& x = i < count ? kernel->inputs[i] : kernel->outputs[i - count];
    if (roles[i] != Role::batched) continue;
    // Larger ones would be streamed past the cache.
    if (!x.format() || outgrows_cache(x)) return nullptr;
    x = with_batch(x, batch);
  }
  kernel->slices = kernel->tasks = batch, kernel->run_slice = nullptr, kernel->flops *= batch;
  std::erase_if(kernel->may_overwrite, [&](auto pair) {
    return roles[count + pair.first] != Role::batched || roles[pair.second] != Role::batched;
  });
  std::vector<size_t> operands(roles.size());
  std::iota(operands.begin(), operands.end(), 0);
  const Kernel alone = chain_samples(threads, {{kernel, operands}}, count, roles.size() - count);
  kernel->run = alone.run, kernel->scratch = alone.scratch;
  return kernel;
}

Kernel chain_samples(int threads, const std::vector<SampleLink>& links, size_t inputs,
                     size_t outputs) {
  const int64_t batch = links.at(0).first->slices;
  Kernel whole{"kancil:samples", {}, {}};
  whole.tasks = batch;
  std::vector<Stage> stages;
  std::map<size_t, std::pair<Layout, Role>> tensors;
  size_t room = 0;
  for (const auto& [kernel, operands] : links) {
    const size_t count = kernel->inputs.size();
    if (kernel->slices != batch || operands.size() > kMostOperands)
      fail("chain: ", kernel->implementation, " does not run on ", batch, " samples");
    for (size_t i = 0; i < operands.size(); ++i)
      tensors.try_emplace(operands[i],
                          i < count ? kernel->inputs[i] : kernel->outputs.at(i - count),
                          kernel->roles.at(i));
    stages.push_back({kernel->one, operands});
    room = std::max(room, apart(kernel->one->scratch));
    whole.flops += kernel->flops;
  }
  const size_t rooms = whole.reserve<std::byte>(threads * room);
  std::vector<Place> places;
  std::vector<Gathered> gathered;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [layout, role] = tensors.at(i);
    const size_t bytes = layout.bytes();
    if (i >= inputs + outputs) {
      const size_t own = apart(bytes / batch);
      places.push_back({false, whole.reserve<std::byte>(threads * own), 0, own});
      continue;
    }
    (i < inputs ? whole.inputs : whole.outputs).push_back(layout);
    if (i < inputs || role == Role::batched) {
      places.push_back({true, 0, role == Role::batched ? bytes / batch : 0, 0});
    } else {
      places.push_back({false, whole.reserve<std::byte>(batch * bytes), bytes, 0});
      gathered.push_back({i - inputs, places.back().offset, bytes, role == Role::summed});
    }
  }
  whole.run = [=](const Call& call) {
    parallel_for(batch, kSerialWork, [&](int64_t sample, int thread) {
      const auto address = [&](size_t i) -> void* {
        const auto [given, offset, per_sample, per_thread] = places[i];
        void* start = !given       ? call.scratch
                      : i < inputs ? call.inputs[i]
                                   : call.outputs[i - inputs];
        return static_cast<std::byte*>(start) + offset + sample * per_sample + thread * per_thread;
      };
      const int team = omp_get_max_threads();
      omp_set_num_threads(1);
      for (const auto& [kernel, operands] : stages) {
        void* pointers[kMostOperands];
        std::ranges::transform(operands, pointers, address);
        kernel->run({pointers, pointers + kernel->inputs.size(),
                     call.scratch + rooms + thread * room, call.stream});
      }
      omp_set_num_threads(team);
    });
    for (const auto& [output, copies, bytes, summed] : gathered)
      sum_parts(call.out(output), call.temporary(copies), summed ? batch : 1, bytes / 4);
  };
  return whole;
}

}  // namespace kancil
