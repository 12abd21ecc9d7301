// Attention's forward pass. A task takes a block of one cell's queries through all the keys, with a
// running softmax. The outputs are y, each query's Softmax, and the weights if they are kept.
#include <bit>
#include <cmath>
#include <span>

#include "kernels/attention/attention.h"

namespace kancil::attention {
namespace {

constexpr int64_t kMostQueries = 512;  // of a task, which packs each block of keys for them all

// Tensors have no bool dtype, so these are the masks that may not mean what their dtype says.
void check_mask(const Call& call, int64_t count, bool keeps) {
  const uint32_t one = keeps ? 1 : std::bit_cast<uint32_t>(1.f);
  std::atomic<bool> ones = false, others = false;
  parallel_spans(count, [&](int64_t at, int64_t length) {
    for (const int64_t end = at + length; at < end && !others; at += 4096) {
      uint32_t any = 0, other = 0;
      for (const uint32_t bits :
           std::span(call.in<uint32_t>(kMasks) + at, std::min<int64_t>(4096, end - at)))
        any |= bits, other |= (bits != 0) & (bits != one);
      if (any) ones = true;
      if (other) others = true;
    }
  });
  if (keeps && others)
    fail(
        "attention: an int32 mask says which keys to keep, so it must hold only 0 and 1. "
        "To add it to the scores, give mask.as_type('float')");
  if (!keeps && ones && !others)
    fail(
        "attention: a float32 mask is added to the scores, but this one holds only 0 and 1, as a "
        "bool array or a comparison does. To keep the keys where it is 1, give "
        "mask.as_type('int'); to add it, give mask - 1, which softmax takes for the same");
}

struct Forward : Attention {
  Cut key_blocks, query_blocks;
  int64_t pitch, keys_room, values_room, tile_room;

  explicit Forward(const Problem& p) : Attention(p, p.result(), 1) {
    key_blocks = at_most(keeps ? keys : most_keys, {0, keys}, machine().lanes);
    query_blocks = at_most(kMostQueries, {0, queries}, kRowUnit);
    const int64_t busy = std::min(ceil_div(4 * p.device.threads, cells), ceil_div(queries, 24));
    query_blocks.parts = std::max(query_blocks.parts, busy);
    pitch = pitch_of(key_blocks.longest());
    keys_room = pitch * width, values_room = pitch * round_up(value_width, 16);
    tile_room = pitch * std::min(most_queries, queries);
  }

  int64_t tasks() const { return cells * query_blocks.parts; }
  int64_t room() const { return keys_room + values_room + (2 - dropout.empty()) * tile_room; }

  // Short and long causal blocks take turns, so that neighbouring tasks even out.
  Range queries_of(int64_t task) const {
    const int64_t i = task % query_blocks.parts;
    return query_blocks[i % 2 ? i / 2 : query_blocks.parts - 1 - i / 2];
  }

  void run(const Call& call, int64_t task, float* scratch, float if_none) const {
    const int64_t cell = task / query_blocks.parts;
    const Range own = queries_of(task);
    const Cut strips = at_most(most_queries, own, kRowUnit);
    simd::Softmax* const softmax = call.out<simd::Softmax>(1) + cell * queries;
    float *const room = scratch + keys_room + values_room, *const factors = room + tile_room;
    for (int64_t block = 0; block < key_blocks.parts; ++block) {
      const Range columns = tile(cell, own, key_blocks[block], pitch).keys;
      if (columns.count == 0) break;
      const Right k =
          Right::turned(in(call, kK, cell, columns), if_packing(scratch), *call.in(kScale));
      const Right v = Right::of(in(call, kV, cell, columns), if_packing(scratch + keys_room));
      // Each strip fetches a part of the next block, which after the last is the next task's.
      const bool last = block + 1 == key_blocks.parts;
      const int64_t next_task = std::min(task + last, tasks() - 1);
      const int64_t next_cell = next_task / query_blocks.parts;
      const Cut next_keys{key_blocks[last ? 0 : block + 1], 1, strips.parts};

      for (int64_t strip = 0; strip < strips.parts; ++strip) {
        const Tile t = tile(cell, strips[strip], columns, pitch);
        if (t.keys.count == 0) continue;
        const bool more = strip + 1 < strips.parts;
        const Range next_rows =
            more ? strips[strip + 1] : at_most(most_queries, queries_of(next_task), kRowUnit)[0];
        const Rows y = out(call, 0, cell, t.queries);
        float* weights = keeps ? out(call, 2, cell, t.queries).first : room;
        score(
            call, t, k, weights,
            {in(call, kK, next_cell, next_keys[strip]), in(call, kV, next_cell, next_keys[strip])});
        loops().weigh(t.shape, weights, softmax + t.queries.first, y, block == 0);
        if (keeps) loops().finish(softmax + t.queries.first, t.in(weights), if_none);
        if (!dropout.empty()) {
          draw(call, t, factors);
          loops().mask(t.shape, factors, {simd::Mask::kMultiplies, weights, pitch, 1});
          weights = factors;
        }
        v.times(t.in(weights), y, block > 0,
                {in(call, kQ, more ? cell : next_cell, next_rows),
                 keeps ? out(call, 2, more ? cell : next_cell, next_rows) : Rows{}});
      }
    }
    if (!keeps) loops().finish(softmax + own.first, out(call, 0, cell, own), if_none);
  }
};

Kernel forward(const Problem& p) {
  const Forward plan(p);
  Kernel kernel = plan.kernel(1, 1);
  kernel.tasks = plan.tasks();
  kernel.reserve(plan.room() * p.device.threads);
  kernel.fallible = p.op.flag("checks_mask");
  const int64_t checked = kernel.fallible ? p.inputs[kMasks].count() : 0;
  const float if_none = p.op.flag("strict") ? NAN : 0;
  const int64_t work = kernel.flops / 16 / plan.tasks() + 64;
  kernel.run = [=](const Call& call) {
    if (checked) check_mask(call, checked, plan.masks[0] == simd::Mask::kKeeps);
    parallel_for(plan.tasks(), work, [&](int64_t task, int thread) {
      plan.run(call, task, call.temporary(0) + thread * plan.room(), if_none);
    });
  };
  return kernel;
}

const Family kAttention("attention", Family::kAll, forward, Family::kStrides);

}  // namespace
}  // namespace kancil::attention
