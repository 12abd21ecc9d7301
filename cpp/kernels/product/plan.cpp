#include "kernels/product/plan.h"

#include <numeric>

namespace kancil {

Plan::Plan(const ProductProblem& problem, int64_t threads) : ProductProblem(problem) {
  constexpr int64_t kLongestSum = 1 << 16;  // longer ones lose accuracy unless they are split
  choose_blocks();
  // A result in bfloat16 cannot hold a part of a sum.
  shares = at_most(c.half ? k : kLongestSum, {0, k}, depth_unit);
  share_out(threads);
  // A thread keeps its block of b from task to task, so small tasks cost nothing and even out.
  if (shares.longest() <= deepest) rows.parts = std::max(rows.parts, ceil_div(m, tallest));
}

void Plan::choose_blocks() {
  const Machine& cpu = machine();
  const auto plain = [](const Matrix& x) {
    return x.rows.endless() && x.columns.endless() && !x.half;
  };
  // How many rows so far apart the first cache can hold, since they compete for its sets.
  const auto fitting = [&](int64_t pitch) {
    return cpu.l1 / std::max<int64_t>(std::gcd(4 * pitch, 4096), 64);
  };
  const int64_t panel = simd::panel_of(cpu.isa), shallow = cpu.l1 / 512;
  const bool turned_a = a.columns.step != 1, strided_a = turned_a && a.columns.step > lanes;
  const bool turned_b = b.columns.step != 1, strided_b = !turned_b && b.rows.step > lanes;
  dots = plain(a) && plain(b) && plain(c) && !paired && !sums_columns && !turned_a &&
         b.rows.step == 1 && std::min(m, n) <= 32 && k >= 8 * std::min(m, n);
  // A copy costs about as much as ten multiply-adds of each value. So a narrow transposed a, as
  // in a weight gradient, is read where it lies, in blocks shallow enough for the first cache.
  const bool near_a = a.columns.step <= 400 && fitting(a.columns.step) >= 2 * shallow;
  packs_a = a.half || (strided_a && !near_a && n > panel);
  // With too few rows of a to repay packing, a wide b is read a few rows at a time.
  const bool streams = strided_b && !b.half && m <= 24 && n > 192;
  deepest = c.half                  ? k
            : dots                  ? 2048
            : streams               ? (m <= 6 ? 8 : 32)
            : strided_a && !packs_a ? shallow
            : turned_a              ? 256
                                    : (k <= 1024 ? k : 512);
  const int64_t run = std::min(a.columns.run, b.rows.run);
  depth_unit = run <= deepest && run > lanes ? run : std::min<int64_t>(deepest, 16);
  deepest = at_most(deepest, {0, k}, depth_unit).longest();
  const bool near_b = b.rows.step % lanes == 0 && fitting(b.rows.step) >= 2 * deepest;
  packs_b = !dots && (b.half || turned_b || (strided_b && m > 24 && !near_b));

  columns = at_most(std::clamp<int64_t>(cpu.l2 / 8 / deepest, 1, 3072), {0, n}, panel);
  rows = {{0, m}, turned_a ? lanes : row_unit(), 1};
  const int64_t most = std::min(cpu.l1 / 4 / deepest, cpu.l2 / 16 / columns.longest());
  tallest = strided_a && !packs_a && near_a ? 192 : std::clamp<int64_t>(most, 48, 192);
  tallest = round_up(tallest - rows.unit / 2, rows.unit);
}

// Parts that straddle two samples would leave each a sliver of a tile.
int64_t Plan::row_unit() const {
  const int64_t run = std::min(a.rows.run, c.rows.run);
  for (int64_t unit = 64; run < m && unit > 6; --unit)
    if (run % unit == 0) return unit;
  return 6;
}

// In multiply-adds of one vector: those of the busiest thread, its reads of each side, and the
// sum of the shares.
double Plan::time(int64_t threads) const {
  const double r = rows.longest(), d = shares.longest(), v = ceil_div(columns.longest(), lanes);
  const double task = d * (r * v + 12 * v + 8 * r / lanes) + 8 * r * v + 500;
  const double sums = shares.parts > 1 ? 12.0 * tasks() * r * v / threads + 10000 : 0;
  return ceil_div(tasks(), threads) * task + sums;
}

// Tries finer cuts than the caches need, to keep the threads busy.
void Plan::share_out(int64_t threads) {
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

}  // namespace kancil
