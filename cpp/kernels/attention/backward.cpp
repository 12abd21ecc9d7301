// Attention's gradients. After the forward pass's inputs come its outputs and dy, and the outputs
// are the gradients of q, k, v and one mask, of which those that nobody wants are empty.
//
// Where cells are too few for the threads, their blocks of keys and of queries are dealt into
// shares. In each round a task has one share of each to itself, so it adds straight to the results,
// and the sums have a fixed order.
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/attention/attention.h"

namespace kancil::attention {
namespace {

enum Output : size_t { kDq, kDk, kDv, kDmask };

void clear(const Rows& x) {
  for (int64_t r = 0; r < x.count; ++r) std::memset(x.first + r * x.pitch, 0, 4 * x.width);
}

struct Backward : Attention {
  size_t y_input, dy_input;
  int64_t learned;  // the mask that gets a gradient, or -1
  std::array<bool, 4> wants;
  // Cells that add to the same part of the mask's gradient are a family, and are neighbours in
  // `order`. A team of them takes turns in one task, and each team has a copy of that gradient.
  std::vector<int64_t> order;
  int64_t family = 1, teams = 1, mask_size;
  Range taken;  // of the groups
  int64_t shares;
  Cut key_blocks, query_blocks;
  int64_t pitch, keys_room, queries_room, tile_room;

  explicit Backward(const Problem& p)
      : Attention(p, p.inputs.back().shape(), kDmask),
        y_input(saved()),
        dy_input(p.inputs.size() - 1),
        learned(p.op.number("learned")),
        order(cells),
        mask_size(p.op.outputs[kDmask].count()) {
    for (size_t i = 0; i < wants.size(); ++i) wants[i] = p.op.outputs[i].count() > 0;
    std::iota(order.begin(), order.end(), 0);
    const int64_t threads = p.device.threads;
    if (wants[kDmask]) {
      const auto place = [&](int64_t cell) { return outputs[kDmask].offset(cell); };
      std::ranges::stable_sort(order, {}, place);
      family = std::ranges::count(order, 0, place);
      teams = std::min(family, ceil_div(threads, cells / family));
    }
    share_out({0, groups()}, threads);
  }

  void share_out(Range some, int64_t threads) {
    taken = some, shares = 1;
    // A further round must repay its barrier and its smaller tiles.
    const auto time = [&](int64_t n) {
      return ceil_div(taken.count * n, threads) * (1 + 0.05 * std::log2(n)) / n;
    };
    for (int64_t n = 2; n <= std::min({threads, queries / 24, keys / 32}); ++n)
      if (time(n) < time(shares)) shares = n;
    key_blocks = at_most(most_keys, {0, keys}, machine().lanes);
    query_blocks = at_most(most_queries, {0, queries}, kRowUnit);
    for (Cut* cut : {&key_blocks, &query_blocks}) cut->parts = round_up(cut->parts, shares);
    pitch = pitch_of(keeps ? keys : key_blocks.longest());
    const int64_t widest = round_up(std::max(width, value_width), 16);
    keys_room = round_up(key_blocks.longest(), 16) * widest,
    queries_room = query_blocks.longest() * widest;
    tile_room = pitch * query_blocks.longest();
  }

  int64_t groups() const { return cells / family * teams; }
  int64_t tasks() const { return taken.count * shares; }
  int64_t room() const { return 3 * keys_room + queries_room + 3 * tile_room; }

  void run(const Call& call, int64_t task, int64_t round, float* scratch, float* dmasks) const {
    const int64_t share = task % shares, group = taken.first + task / shares, team = group % teams;
    const Range members = Cut{{0, family}, 1, teams}[team];
    for (int64_t i = members.first; i < members.end(); ++i) {
      const int64_t at = group / teams * family + i;
      for (int64_t block = share; block < key_blocks.parts; block += shares)
        visit(call, at, block, (share + round) % shares, scratch, dmasks + team * mask_size);
    }
  }

  // One block of a cell's keys, against a share of its queries.
  void visit(const Call& call, int64_t at, int64_t block, int64_t share, float* scratch,
             float* dmask) const {
    const auto take = [&](int64_t count) { return std::exchange(scratch, scratch + count); };
    const int64_t cell = order[at];
    const Range columns = key_blocks[block];
    const float scale = *call.in(kScale);
    const Rows k_rows = in(call, kK, cell, columns), v_rows = in(call, kV, cell, columns);
    const Right turned_k =
        Right::turned(k_rows, keeps ? nullptr : if_packing(take(keys_room)), scale);
    const Right k = Right::of(k_rows, wants[kDq] ? if_packing(take(keys_room)) : nullptr);
    const Right turned_v = Right::turned(v_rows, if_packing(take(keys_room)));
    float *const room = take(queries_room), *const weights = take(tile_room);
    float *const slopes = take(tile_room), *const factors = dropout.empty() ? nullptr : scratch;
    const simd::Softmax* softmax = call.in<simd::Softmax>(y_input + 1) + cell * queries;
    const bool first_round = share == block % shares;
    // Each strip fetches a part of the next block, which after the last is the next cell's.
    const bool last = block + shares >= key_blocks.parts;
    const int64_t next_cell = order[std::min(at + last, cells - 1)];
    const Cut next_block{key_blocks[last ? block % shares : block + shares], 1,
                         query_blocks.parts / shares};

    for (int64_t strip = share; strip < query_blocks.parts; strip += shares) {
      const Tile t = tile(cell, query_blocks[strip], columns, pitch);
      // The first tile to reach a row of a gradient writes it, and the others add to it.
      const bool new_keys = first_round && strip == share;
      const bool new_queries = first_round && block == share;
      const Range unseen{t.keys.end(), columns.count - t.keys.count};
      if (wants[kDk] && new_keys) clear(out(call, kDk, cell, unseen));
      if (wants[kDv] && new_keys) clear(out(call, kDv, cell, unseen));
      if (wants[kDq] && new_queries && t.keys.count == 0) clear(out(call, kDq, cell, t.queries));
      if (t.keys.count == 0) continue;

      const Rows q = in(call, kQ, cell, t.queries), dy = in(call, dy_input, cell, t.queries);
      float* kept = keeps ? in(call, y_input + 2, cell, t.queries).first + columns.first : nullptr;
      if (!kept) score(call, t, turned_k, weights, {});
      turned_v.times(dy, t.in(slopes), false, {kept ? t.in(kept) : Rows{}});
      if (factors) draw(call, t, factors);
      // A mask comes after the scale, so its gradient comes before.
      const float early = learned < 0 ? scale : 1;
      loops().backward(t.shape, kept, softmax + t.queries.first, factors,
                       in(call, y_input, cell, t.queries), dy, early, weights, slopes);
      unmask(call, t, slopes, dmask);
      if (early != scale) loops().scale(t.in(slopes), scale);

      const auto next_keys = [&](size_t i) {
        return in(call, i, next_cell, next_block[strip / shares]);
      };
      const auto next_queries = [&, more = strip + shares < query_blocks.parts](size_t i) {
        return in(call, i, more ? cell : next_cell, query_blocks[more ? strip + shares : share]);
      };
      if (wants[kDv])
        Right::of(dy, room).times_turned(t.in(kept && !factors ? kept : weights),
                                         out(call, kDv, cell, t.keys), !new_keys,
                                         {next_keys(kK), next_keys(kV)});
      if (wants[kDk])
        Right::of(q, room).times_turned(t.in(slopes), out(call, kDk, cell, t.keys), !new_keys,
                                        {next_queries(kQ), next_queries(y_input)});
      if (wants[kDq])
        k.times(t.in(slopes), out(call, kDq, cell, t.queries), !new_queries,
                {next_queries(dy_input)});
    }
  }

  // Takes the gradient back through the masks.
  void unmask(const Call& call, const Tile& t, float* slopes, float* dmask) const {
    for (int64_t i = masks.size(); i-- > 0;) {
      if (std::strchr("*/&", masks[i])) loops().mask(t.shape, slopes, mask(call, t, i));
      if (i != learned) continue;
      const Rows to = outputs[kDmask].at(dmask, t.cell, t.queries);
      loops().add_to(t.shape, slopes, to.first + t.keys.first, to.pitch);
    }
  }
};

Kernel backward(const Problem& p) {
  const Backward plan(p);
  const auto& wants = plan.wants;
  Kernel kernel = plan.kernel(!plan.keeps + wants[kDq] + wants[kDk], 1 + wants[kDv]);
  // Shares cost more, so only the groups that are left over once each thread has had its own get
  // any.
  const int64_t threads = p.device.threads, groups = plan.groups(), rest = groups % threads;
  std::vector<Backward> stages(plan.shares > 1 && groups > threads ? 2 : 1, plan);
  if (stages.size() == 2) {
    stages[0].share_out({0, groups - rest}, threads);
    stages[1].share_out({groups - rest, rest}, threads);
  }
  for (const Backward& stage : stages) kernel.tasks += stage.tasks();
  const int64_t room = std::max(stages.front().room(), stages.back().room());
  kernel.reserve(room * threads);
  const size_t copies = kernel.reserve(plan.teams > 1 ? plan.teams * plan.mask_size : 0);
  const int64_t work = kernel.flops / 16 / groups;
  kernel.run = [=](const Call& call) {
    float* dmasks = plan.teams > 1 ? call.temporary(copies) : call.out(kDmask);
    zero_bytes(dmasks, 4 * plan.teams * plan.mask_size);
    for (const Backward& stage : stages)
      for (int64_t round = 0; round < stage.shares; ++round)
        parallel_for(stage.tasks(), work / stage.shares / stage.shares + 64,
                     [&](int64_t task, int thread) {
                       stage.run(call, task, round, call.temporary(0) + thread * room, dmasks);
                     });
    if (plan.teams > 1) sum_parts(call.out(kDmask), dmasks, plan.teams, plan.mask_size);
  };
  return kernel;
}

const Family kBackward("attention_backward", Family::kAll, backward, Family::kStrides);

}  // namespace
}  // namespace kancil::attention
