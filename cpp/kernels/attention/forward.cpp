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
  Blocks key_blocks, query_blocks;
  int64_t pitch, keys_room, values_room, tile_room;

  explicit Forward(const Problem& p) : Attention(p, p.result(), 1) {
    key_blocks = {keys, machine().lanes, ceil_div(keys, round_up(most_keys, 16))};
    const int64_t busy = std::min(ceil_div(4 * p.device.threads, cells), ceil_div(queries, 24));
    query_blocks = {queries, 6, std::max(ceil_div(queries, kMostQueries), busy)};
    pitch = pitch_of(key_blocks.longest());
    keys_room = pitch * width, values_room = pitch * round_up(value_width, 16);
    tile_room = pitch * most_queries;
  }

  int64_t tasks() const { return cells * query_blocks.count; }
  int64_t room() const { return keys_room + values_room + 2 * tile_room; }

  // Short and long causal blocks take turns, so that neighbouring tasks even out.
  Range queries_of(int64_t task) const {
    const int64_t i = task % query_blocks.count;
    return query_blocks[i % 2 ? i / 2 : query_blocks.count - 1 - i / 2];
  }

  void run(const Call& call, int64_t task, float* scratch, float if_none) const {
    const int64_t cell = task / query_blocks.count;
    const Range own = queries_of(task);
    const Blocks strips{own.count, 6, ceil_div(own.count, most_queries)};
    const auto softmax = [&](Range rows) {
      return call.out<simd::Softmax>(1) + cell * queries + rows.first;
    };
    float *const room = scratch + keys_room + values_room, *const factors = room + tile_room;
    for (int64_t block = 0; block < key_blocks.count; ++block) {
      const Range columns = tile(cell, own, key_blocks[block], pitch).keys;
      if (columns.count == 0) break;
      const Packed k =
          pack_turned(in(call, kK, cell, columns.first), columns.count, scratch, *call.in(kScale));
      const Packed v = pack(in(call, kV, cell, columns.first), columns.count, scratch + keys_room);
      // What the next block packs, or after the last one, the next task.
      const bool last = block + 1 == key_blocks.count;
      const int64_t next_cell = last ? std::min(task + 1, tasks() - 1) / query_blocks.count : cell;
      const Range next = key_blocks[last ? 0 : block + 1];
      for (int64_t strip = 0; strip < strips.count; ++strip) {
        const Range rows{own.first + strips[strip].first, strips[strip].count};
        const Tile t = tile(cell, rows, columns, pitch);
        if (t.keys.count == 0) continue;
        const Range part = Blocks{next.count, 1, strips.count}[strip];
        const auto ahead = [&](Input i) {
          return region(in(call, i, next_cell, next.first + part.first), part.count);
        };
        const bool more = strip + 1 < strips.count;
        const int64_t next_row = more ? rows.end() : last ? queries_of(task + 1).first : own.first;
        const simd::Rows y = out(call, 0, cell, rows.first);
        float* weights = keeps ? out(call, 2, cell, rows.first).first : room;
        score(call, t, k, weights, {ahead(kK)});
        loops().weigh(t.shape, weights, softmax(rows), y, block == 0);
        if (!dropout.empty()) {
          draw(call, t, factors);
          loops().mask(t.shape, factors, {simd::Mask::kMultiplies, weights, pitch, 1});
          weights = factors;
        }
        multiply(
            {t.rows(weights),
             false,
             v,
             y,
             rows.count,
             t.keys.count,
             block > 0,
             {ahead(kV), region(in(call, kQ, more ? cell : next_cell, next_row), rows.count)}});
      }
    }
    loops().finish(own.count, softmax(own), out(call, 0, cell, own.first), if_none);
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
