// A task owns a tile of the result and a share of the inner axis. It takes that share a block at a
// time: the block of b stays in the second cache, and chunks of a's rows stream past it.
#include "kernels/product/product.h"

#include <utility>

#include "simd/product.h"

namespace kancil {
namespace {

constexpr int64_t kLongestSum = 1 << 16;  // longer ones lose accuracy unless they are split
constexpr float kOne = 1;

const simd::ProductLoops& loops() { return simd::loops<simd::ProductLoops>(); }

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// A range in near-equal parts, which are whole units but for the last.
struct Cut {
  Range whole;
  int64_t unit, parts;
  int64_t units() const { return ceil_div(whole.count, unit); }
  int64_t longest() const { return std::min(ceil_div(units(), parts) * unit, whole.count); }
  Range operator[](int64_t i) const {
    if (parts == 1) return whole;
    const int64_t each = units() / parts, longer = units() % parts;
    const int64_t first = (i * each + std::min(i, longer)) * unit;
    return {whole.first + first, std::min((each + (i < longer)) * unit, whole.count - first)};
  }
};

Cut at_most(int64_t most, Range whole, int64_t unit) {
  return {whole, unit, ceil_div(whole.count, round_up(most, unit))};
}

// A matrix in memory, or a copy of its block from (`top`, `left`).
struct View {
  const void* data;
  Steps rows, columns;
  bool half = false;
  int64_t top = 0, left = 0;

  int64_t offset(int64_t row, int64_t column) const {
    return rows[row - top] + columns[column - left];
  }
  float* at(int64_t row, int64_t column) const {
    return static_cast<float*>(advance(const_cast<void*>(data), offset(row, column), half));
  }
  View turned() const { return {data, columns, rows, half, left, top}; }
  // Where the run of rows ends that has this one.
  int64_t run_end(int64_t row) const {
    return rows.endless() ? rows.run : row + rows.run - (row - top) % rows.run;
  }
  // Along dense columns, runs of one vector are no obstacle, since the loops step by vectors.
  int64_t vector_step(int64_t lanes) const { return columns.run == lanes ? columns.jump : lanes; }
  int64_t vectors_end(int64_t column, int64_t lanes) const {
    return columns.run == lanes ? Steps::kEndless : turned().run_end(column);
  }

  // The memory of a block, or of its first run.
  simd::Region region(Range r, Range c) const {
    if (r.count <= 0 || c.count <= 0) return {};
    if (columns.step != 1) return turned().region(c, r);
    const int64_t count = std::min(r.end(), run_end(r.first)) - r.first;
    const float* first = at(r.first, c.first);
    if (columns.endless()) return {first, c.count >> half, count, rows.step >> half};
    return {first, count * rows.step >> half, ceil_div(c.count, columns.run), columns.jump >> half};
  }
};

const View kOnes{&kOne, {0}, {0}};

// Copies a block into float32. The columns of `to` are dense.
void copy(View from, const View& to, Range rows, Range columns) {
  const int64_t lanes = machine().lanes;
  const bool turns = from.columns.step != 1;
  if (turns) from = from.turned(), std::swap(rows, columns);
  for (int64_t i = rows.first, bottom; i < rows.end(); i = bottom)
    for (int64_t j = columns.first, right; j < columns.end(); j = right) {
      bottom = std::min(rows.end(), from.run_end(i));
      right = std::min(columns.end(), from.vectors_end(j, lanes));
      (turns ? loops().pack_turned : loops().pack)(
          {from.at(i, j), bottom - i, right - j, from.rows.step, from.vector_step(lanes),
           turns ? to.at(j, i) : to.at(i, j), to.rows.step, to.vector_step(lanes), from.half});
    }
}

// Where a block of sums starts from, and how it ends.
struct Finish {
  const float* bias = nullptr;
  const void* addend = nullptr;
  float low = -INFINITY, high = INFINITY;
};

// A block of the product, in as few calls as the runs allow. `p` brings the flags and the regions.
void multiply(simd::Product p, const View& a, const View& b, const View& c, Range rows,
              Range columns, Range depth, const Finish& f) {
  const int64_t lanes = machine().lanes, run = std::min(a.columns.run, b.rows.run);
  const bool regular = a.columns.endless() || b.rows.endless() || a.columns.run == b.rows.run;
  p.a_row = a.rows.step, p.a_column = a.columns.step, p.b_row = b.rows.step, p.c_row = c.rows.step;
  p.b_vector = b.vector_step(lanes), p.c_vector = c.vector_step(lanes), p.half = c.half;
  for (int64_t i = rows.first; i < rows.end(); i += p.m)
    for (int64_t j = columns.first; j < columns.end(); j += p.n)
      for (int64_t k = depth.first; k < depth.end(); k += p.k * p.groups) {
        p.m = std::min({rows.end(), a.run_end(i), c.run_end(i)}) - i;
        p.n = std::min({columns.end(), b.vectors_end(j, lanes), c.vectors_end(j, lanes)}) - j;
        p.k = std::min({depth.end(), a.turned().run_end(k), b.run_end(k)}) - k;
        p.groups = regular && p.k == run ? (depth.end() - k) / run : 1;
        if (p.groups > 1)
          p.a_group = a.offset(i, k + run) - a.offset(i, k),
          p.b_group = b.offset(k + run, j) - b.offset(k, j);
        p.a = a.at(i, k), p.b = b.at(k, j), p.c = c.at(i, j);
        const bool first = k == depth.first, last = k + p.k * p.groups == depth.end();
        p.accumulate = !first;
        p.bias = first && f.bias ? f.bias + j : nullptr;
        p.addend = f.addend ? static_cast<const float*>(advance(f.addend, c.offset(i, j), c.half))
                            : nullptr;
        p.low = last ? f.low : -INFINITY, p.high = last ? f.high : INFINITY;
        loops().multiply(p);
        p.later[0] = p.later[1] = {};
      }
}

// The same for dense rows of a and columns of b.
void multiply_dots(simd::Product p, const View& a, const View& b, const View& c, Range rows,
                   Range columns, Range depth, const Finish& f) {
  const int64_t i = rows.first, j = columns.first, k = depth.first;
  p = {a.at(i, k),  b.at(k, j),  c.at(i, j), rows.count,     columns.count,
       depth.count, a.rows.step, 1,          b.columns.step, c.rows.step};
  p.bias = f.bias ? f.bias + j : nullptr, p.low = f.low, p.high = f.high;
  if (f.addend) p.addend = static_cast<const float*>(f.addend) + c.offset(i, j);
  loops().dots(p);
}

void report(const ProductData& data, const View& c, Range rows, Range columns) {
  if (!data.finished) return;
  const int64_t cell =
      (static_cast<const char*>(c.data) - static_cast<char*>(data.c)) / (c.half ? 2 : 4);
  for (int64_t i = rows.first, count; i < rows.end(); i += count) {
    count = std::min(rows.end(), c.run_end(i)) - i;
    const int64_t offset = cell + c.offset(i, columns.first);
    if (c.columns.endless())
      data.finished(offset, count, columns.count, c.rows.step);
    else
      data.finished(offset, ceil_div(columns.count, c.columns.run), count * c.rows.step,
                    c.columns.jump);
  }
}

// What a thread has in its scratch memory, so that its next task need not pack that again.
struct alignas(64) Held {
  const void* b;
  int64_t depth, width;
  bool operator==(const Held&) const = default;
};

struct Plan : ProductProblem {
  int64_t lanes = machine().lanes;
  bool dots;  // both sides are dense along the inner axis, and one of them is thin
  bool packs_a, packs_b;
  int64_t deepest, depth_unit;  // of a block
  int64_t tallest = 48;         // of a chunk
  Cut rows, columns, shares;

  Plan(const ProductProblem& problem, int64_t threads) : ProductProblem(problem) {
    const auto plain = [](const Matrix& x) {
      return x.rows.endless() && x.columns.endless() && !x.half;
    };
    const bool turned_a = a.columns.step != 1;
    const bool ready = b.columns.step == 1 && b.rows.step <= lanes;
    dots = plain(a) && plain(b) && plain(c) && !paired && !sums_columns && !turned_a &&
           b.rows.step == 1 && std::min(m, n) <= 32 && k >= 8 * std::min(m, n);
    packs_a = a.half || (turned_a && a.columns.step > lanes);
    packs_b = !dots && (b.half || b.columns.step != 1 || (!ready && m > 24));
    // With too few rows of a to repay packing, a wide b is read a few rows at a time.
    const bool streams = !packs_b && !ready && !dots && n > 192 && !c.half;
    const int64_t run = std::min(a.columns.run, b.rows.run);
    deepest = c.half ? k : dots ? 2048 : streams ? (m <= 6 ? 8 : 32) : turned_a ? 256 : 1024;
    depth_unit = run <= deepest && run > lanes ? run : std::min<int64_t>(deepest, 16);
    deepest = at_most(deepest, {0, k}, depth_unit).longest();
    rows = {{0, m}, turned_a ? lanes : 6, 1};
    columns = at_most(std::clamp<int64_t>(machine().l2 / 8 / deepest, 1, 3072), {0, n},
                      simd::panel_of(machine().isa));
    shares = at_most(c.half ? k : kLongestSum, {0, k}, depth_unit);
    share_out(threads);
    if (shares.longest() <= deepest) rows.parts = std::max(rows.parts, ceil_div(m, tallest));
  }

  int64_t tasks() const { return product(batch) * rows.parts * columns.parts * shares.parts; }

  // In multiply-adds of one vector: those of the busiest thread, its reads of each side, and the
  // sum of the shares.
  double time(int64_t threads) const {
    const double r = rows.longest(), d = shares.longest(), v = ceil_div(columns.longest(), lanes);
    const double task = d * (r * v + 12 * v + 8 * r / lanes) + 8 * r * v + 500;
    const double sums = shares.parts > 1 ? 12.0 * tasks() * r * v / threads + 10000 : 0;
    return ceil_div(tasks(), threads) * task + sums;
  }

  // Tries finer cuts than the caches need, to keep the threads busy.
  void share_out(int64_t threads) {
    const auto finer = [](Cut cut, int64_t times) {
      std::vector<Cut> cuts;
      for (const int64_t most = std::min(cut.units(), cut.parts * times); cut.parts <= most;
           cut.parts += ceil_div(cut.parts, 8))
        cuts.push_back(cut);
      return cuts;
    };
    const std::vector<Cut> all[] = {finer(rows, threads), finer(columns, threads),
                                    finer(shares, c.half ? 1 : threads)};
    const int64_t most_tasks = std::max(2 * tasks(), tasks() + 8 * threads);
    std::tuple best(rows, columns, shares);
    double least = time(threads);
    for (const Cut& r : all[0])
      for (const Cut& v : all[1])
        for (const Cut& d : all[2]) {
          rows = r, columns = v, shares = d;
          if (tasks() > most_tasks) break;
          if (const double t = time(threads); t < 0.99 * least) least = t, best = {r, v, d};
        }
    std::tie(rows, columns, shares) = best;
  }

  View view(const Matrix& matrix, const void* data, int64_t cell) const {
    int64_t offset = 0;
    for (size_t i = batch.size(); i-- > 0; cell /= batch[i])
      offset += cell % batch[i] * matrix.batch[i];
    return {advance(data, offset, matrix.half), matrix.rows, matrix.columns, matrix.half};
  }

  // Each share of the inner axis sums into its own dense copy of the result.
  View copy_of_share(const float* copies, int64_t share, int64_t cell) const {
    return {copies + share * share_size() + cell * m * n, {n}, {1}};
  }
  const float* sums_of_share(const float* copies, int64_t share) const {
    return copies + (share + 1) * share_size() - n;
  }
  int64_t share_size() const { return (product(batch) * m + sums_columns) * n; }

  // A spare cache line keeps neighbours out of each other's sets.
  int64_t vector_size() const { return round_up(deepest * lanes, 32) + 16; }
  int64_t b_size() const { return packs_b * ceil_div(columns.longest(), lanes) * vector_size(); }
  int64_t a_size() const { return packs_a * (tallest + lanes) * (round_up(deepest, 32) + 16); }

  // Copies a block with dense rows into `room`, in the one packing.
  View packed(const View& from, Range depth, Range width, float* room, bool ready = false) const {
    const View to{room, {lanes}, {1, lanes, vector_size()}, false, depth.first, width.first};
    if (!ready) copy(from, to, depth, width);
    return to;
  }

  View chunk_of(const View& left, Range chunk, Range depth, float* room) const {
    if (!packs_a) return left;
    if (left.columns.step != 1) return packed(left.turned(), depth, chunk, room).turned();
    const View to{room, {round_up(deepest, 32) + 16}, {1}, false, chunk.first, depth.first};
    copy(left, to, chunk, depth);
    return to;
  }

  void run(int64_t task, const ProductData& data, const float* copies, float* scratch,
           Held& held) const {
    const auto next = [&](int64_t count) { return std::exchange(task, task / count) % count; };
    const Range row = rows[next(rows.parts)], column = columns[next(columns.parts)];
    const int64_t share = next(shares.parts), cell = task;
    const View left = view(a, data.a, cell), right = view(b, data.b, cell);
    const bool direct = shares.parts == 1;
    const View out = direct ? view(c, data.c, cell) : copy_of_share(copies, share, cell);
    const Cut blocks = at_most(deepest, shares[share], depth_unit);
    const Cut chunks = at_most(tallest, row, rows.unit);
    simd::Product p{};
    p.paired = paired;
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const Range depth = blocks[block];
      const bool last = block + 1 == blocks.parts;
      const Range deeper = last ? Range{} : blocks[block + 1];
      const Held source{right.at(depth.first, column.first), depth.count, column.count};
      const View panels =
          packs_b ? packed(right, depth, column, scratch, std::exchange(held, source) == source)
                  : right;
      Finish f{nullptr, block ? out.data : nullptr};
      if (direct && block == 0)
        f = {data.bias, data.addend ? view(c, data.addend, cell).data : nullptr};
      if (direct && last) f.low = low, f.high = high;
      const Cut pieces{deeper, 1, chunks.parts};
      for (int64_t i = 0; i < chunks.parts; ++i) {
        const Range chunk = chunks[i];
        const View strips = chunk_of(left, chunk, depth, scratch + b_size());
        const Range below{row.end(), std::min(chunk.count, m - row.end())};
        p.later[0] = i + 1 < chunks.parts ? left.region(chunks[i + 1], depth)
                     : last               ? left.region(below, depth)
                                          : left.region(chunks[0], deeper);
        p.later[1] = last ? simd::Region{} : right.region(pieces[i], column);
        (dots ? multiply_dots : multiply)(p, strips, panels, out, chunk, column, depth, f);
        if (direct && last) report(data, out, chunk, column);
      }
      if (sums_columns && row.first == 0) {
        const View sums{direct ? data.column_sums : sums_of_share(copies, share), {0}, {1}};
        multiply({}, kOnes, panels, sums, {0, 1}, column, depth,
                 {nullptr, block ? sums.data : nullptr});
      }
    }
  }

  // One row of the result, or after the last of those the sums of b's columns.
  void add_shares(int64_t task, const ProductData& data, const float* copies) const {
    const int64_t cell = task / m, row = task % m;
    const View parts{copies + task * n, {share_size()}, {1}};
    const auto add = [&](const View& out, const Finish& f) {
      multiply({}, kOnes, parts, out, {row, 1}, {0, n}, {0, shares.parts}, f);
    };
    if (cell == product(batch)) return add({data.column_sums, {0}, {1}}, {});
    const View out = view(c, data.c, cell);
    add(out, {data.bias, data.addend ? view(c, data.addend, cell).data : nullptr, low, high});
  }
};

}  // namespace

Matrix Matrix::packed(int64_t depth) {
  const int64_t lanes = machine().lanes;
  return {{lanes}, {1, lanes, depth * lanes}};
}

ProductRun plan_product(const ProductProblem& problem, int threads, Kernel& kernel) {
  const Plan plan(problem, threads);
  const int64_t results = product(plan.batch) * plan.m + plan.sums_columns,
                room = plan.a_size() + plan.b_size();
  const int64_t work = plan.rows.longest() * plan.columns.longest() * plan.shares.longest() / 8;
  kernel.tasks = plan.tasks();
  const int64_t workers = kernel.tasks > 1 ? threads : 1;
  const size_t holdings = kernel.reserve<Held>(workers), rooms = kernel.reserve(workers * room);
  const size_t copies =
      kernel.reserve(plan.shares.parts > 1 ? plan.shares.parts * results * plan.n : 0);
  return [=](const Call& call, const ProductData& data) {
    Held* held = call.temporary<Held>(holdings);
    std::fill_n(held, workers, Held{});
    parallel_for(plan.tasks(), work + 64, [&](int64_t task, int thread) {
      plan.run(task, data, call.temporary(copies), call.temporary(rooms) + thread * room,
               held[thread]);
    });
    if (plan.shares.parts == 1) return;
    parallel_for(results, plan.shares.parts * plan.n,
                 [&](int64_t task, int) { plan.add_shares(task, data, call.temporary(copies)); });
    if (data.finished)
      parallel_for(product(plan.batch), plan.m * plan.n, [&](int64_t cell, int) {
        report(data, plan.view(plan.c, data.c, cell), {0, plan.m}, {0, plan.n});
      });
  };
}

}  // namespace kancil
