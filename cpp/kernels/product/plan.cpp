#include "kernels/product/plan.h"

#include <cmath>
#include <numeric>

namespace kancil {

Plan::Plan(const ProductProblem& problem, int64_t threads) : ProductProblem(problem) {
  constexpr int64_t kLongestSum = 1 << 16;  // longer ones lose accuracy unless they are split
  choose_blocks();
  // A result in bfloat16 cannot hold a part of a sum.
  shares = at_most(c.half ? k : kLongestSum, {0, k}, depth_unit);
  share_out(threads);
  // A thread keeps its block of b from task to task, so small tasks cost nothing and even out.
  if (shares.longest() <= deepest)
    rows.parts = std::min(rows.parts * ceil_div(rows.longest(), tallest), rows.units());
}

// A copy costs about as much as ten multiply-adds of each value, so a side that is used fewer than
// some hundred times is read where it lies, if the first cache can hold a block of it.
void Plan::choose_blocks() {
  constexpr int64_t kTallest = 192;
  const Machine& cpu = machine();
  const auto plain = [](const Matrix& x) {
    return x.rows.endless() && x.columns.endless() && !x.half;
  };
  // Whether the first cache holds so many rows so far apart, which compete for its sets.
  const auto holds = [&](int64_t count, int64_t pitch) {
    return 4 * count <= 3 * cpu.l1 / std::max<int64_t>(std::gcd(4 * pitch, 4096), 64);
  };
  const int64_t panel = simd::panel_of(cpu.isa), shallow = 3 * cpu.l1 / 1024;
  const bool turned_a = a.columns.step != 1, strided_a = turned_a && a.columns.step > lanes;
  const bool turned_b = b.columns.step != 1, strided_b = !turned_b && b.rows.step > lanes;
  dots = plain(a) && plain(b) && plain(c) && !paired && !sums_columns && !turned_a &&
         b.rows.step == 1 && std::min(m, n) <= 32 && k >= 8 * std::min(m, n);
  const bool near_a = strided_a && a.columns.step <= 400 && holds(shallow, a.columns.step);
  const bool short_runs = !turned_a && a.rows.run < 24 && c.rows.endless();
  packs_a = a.half || (((strided_a && !near_a) || short_runs) && n > panel);

  if (c.half)
    deepest = k;
  else if (dots)
    deepest = std::min(m, n) <= 4 ? 8192 : 2048;
  else if (strided_a && !packs_a)
    deepest = shallow;
  else if (strided_b && m <= (k > 1024 ? 96 : 32) &&
           n > 192)  // b takes longer to arrive than to use
    deepest = std::clamp<int64_t>(m / 4 * 16, 8, 128);
  else if (turned_a || !a.columns.endless())
    deepest = 256;
  else  // whole rows of a are one stream
    deepest = k <= 1024 ? k : 512;
  const int64_t run = std::min(a.columns.run, b.rows.run);
  depth_unit = run <= deepest && run > lanes ? run : std::min<int64_t>(deepest, 16);
  deepest = at_most(deepest, {0, k}, depth_unit).longest();

  const bool near_b = holds(deepest, b.rows.step) && (m <= 32 || b.rows.step % lanes == 0);
  packs_b = !dots && (b.half || turned_b || (strided_b && m > 12 && (!near_b || m >= kTallest)));
  // Whole rows of c suit an epilogue, and are worth letting b spill from a small second cache.
  const int64_t room = 4 * deepest * n <= 3 << 18 ? deepest * n : cpu.l2 / 8;
  // Shallow blocks keep coming back to their tile of c, which must stay in that cache.
  const bool revisits = near_a && !packs_a;
  const int64_t widest =
      revisits ? cpu.l2 / 12 / std::min(m, kTallest) : std::max<int64_t>(cpu.l2 / 16 / m, 3072);
  columns = at_most(std::clamp<int64_t>(room / deepest, 1, widest), {0, n}, panel);
  rows = {{0, m}, turned_a ? lanes : row_unit(), 1};
  const int64_t most = std::min(cpu.l1 / 4 / deepest, cpu.l2 / 16 / columns.longest());
  tallest = revisits ? kTallest : std::clamp<int64_t>(most, 48, kTallest);
  tallest = round_up(tallest - rows.unit / 2, rows.unit);
}

// Parts that straddle two samples would leave each a sliver of a tile.
int64_t Plan::row_unit() const {
  const int64_t run = std::min(a.rows.run, c.rows.run);
  for (int64_t unit = 64; run < m && unit > 6; --unit)
    if (run % unit == 0) return unit;
  return 6;
}

// A thread takes many parts in a row, so the longer ones are spread among the others.
Range Plan::rows_of(int64_t part) const {
  const auto start = [&](int64_t i) {
    return std::min(i * rows.units() / rows.parts * rows.unit, m);
  };
  return {start(part), start(part + 1) - start(part)};
}

// In multiply-adds of one vector: those of the busiest thread, its reads of each side, the start
// of each block, and the sum of the shares.
double Plan::time(int64_t threads) const {
  const double r = rows.longest(), d = shares.longest(), v = ceil_div(columns.longest(), lanes);
  // A block of b comes the more slowly, the more threads want it.
  const double fetch = 8 + 4 * std::log2(std::max<int64_t>(threads, 2));
  const double task =
      d * (r * v + fetch * v + 8 * r / lanes) + 8 * r * v + 1200 * std::ceil(d / deepest);
  const double sums = shares.parts > 1 ? 12.0 * tasks() * r * v / threads + 10000 : 0;
  return ceil_div(tasks(), threads) * task + sums;
}

// Tries finer cuts than the caches need, to keep the threads busy. Rows win a tie, since the
// last layer left them in the same thread's cache.
void Plan::share_out(int64_t threads) {
  const auto finer = [&](Cut cut, int64_t times) {
    std::vector<Cut> cuts;
    for (const int64_t most = std::min(cut.units(), cut.parts * times); cut.parts <= most;
         cut.parts += ceil_div(cut.parts, std::max<int64_t>(8, 2 * threads)))
      cuts.push_back(cut);
    return cuts;
  };
  const std::vector<Cut> all[] = {finer(rows, threads), finer(columns, threads),
                                  finer(shares, c.half ? 1 : threads)};
  const int64_t most_tasks = std::max(2 * tasks(), tasks() + 8 * threads);
  std::tuple best(rows, columns, shares);
  double least = time(threads);
  for (const Cut& d : all[2])
    for (const Cut& v : all[1]) {
      if (d.parts * v.parts > most_tasks) break;
      for (const Cut& r : all[0]) {
        rows = r, columns = v, shares = d;
        if (tasks() > most_tasks) break;
        if (const double t = time(threads); t < 0.99 * least) least = t, best = {r, v, d};
      }
    }
  std::tie(rows, columns, shares) = best;
}

}  // namespace kancil
