// Kancil's own matrix product. A task owns a tile of the result and a share of the inner axis, and
// works through it in blocks that fit in cache.
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/product/matmul.h"
#include "simd/product.h"

namespace kancil {
namespace {

using simd::kStrip;
constexpr int64_t kRows = 96, kColumns = 192, kDepth = 256;  // of a packed block
constexpr int64_t kTallest = 8 * kRows;  // a tile's sums are revisited, so they must stay near
constexpr int64_t kDeepest = 1 << 16;    // longer sums lose accuracy unless they are split

const simd::ProductLoops& loops() { return simd::loops<simd::ProductLoops>(); }

enum class Method {
  packed,    // b goes through panels, which many rows of a then read
  streamed,  // a has too few rows to repay packing, so b is read a few rows at a time
  dots,      // both sides are dense along the inner axis, and one of them is thin
};

struct Range {
  int64_t first, count;
};

// An axis in near-equal parts, which start on multiples of `unit`.
struct Cut {
  int64_t length, unit, parts;
  int64_t units() const { return ceil_div(length, unit); }
  int64_t longest() const { return std::min(ceil_div(units(), parts) * unit, length); }
  Range operator[](int64_t i) const {
    const int64_t each = units() / parts, longer = units() % parts;
    const int64_t first = (i * each + std::min(i, longer)) * unit;
    return {first, std::min((each + (i < longer)) * unit, length - first)};
  }
};

Cut at_most(int64_t most, int64_t length, int64_t unit) {
  return {length, unit, ceil_div(length, most)};
}

struct Plan {
  int64_t m, n, k, a_row, a_column, b_row, b_column;
  Shape batch, a_batch, b_batch;
  bool swapped;
  Method method;
  Cut rows, columns, depths;

  Plan(const Matmul& p, int64_t threads)
      : m(p.m),
        n(p.n),
        k(p.k),
        batch(p.batch),
        a_batch(p.a_batch),
        b_batch(p.b_batch),
        swapped(p.transposed_a && n == 1 && !p.biased) {
    // A column has the memory of a row, so it is computed as its transpose.
    if (swapped) std::swap(m, n), std::swap(a_batch, b_batch);
    const bool transposed_a = p.transposed_a && !swapped, transposed_b = p.transposed_b || n == 1;
    a_row = transposed_a ? 1 : k, a_column = transposed_a ? m : 1;
    b_row = transposed_b ? 1 : n, b_column = transposed_b ? k : 1;
    method = !transposed_a && transposed_b && k >= 8 * std::min(m, n) && std::min(m, n) <= 32
                 ? Method::dots
             : !p.transposed_b && m <= 24 && (m <= kStrip || n > kColumns) ? Method::streamed
                                                                           : Method::packed;
    share_out(threads);
  }

  int64_t tasks() const { return product(batch) * rows.parts * columns.parts * depths.parts; }

  // In multiply-adds of one vector: those of the busiest thread, its reads of each side, and the
  // sum of the shares.
  double time(int64_t threads) const {
    const double lanes = simd::lanes_of(simd::isa()), r = rows.longest(), d = depths.longest();
    const double c = std::ceil(columns.longest() / lanes);
    const double task = d * (r * c + 12 * c + 8 * r / lanes) + 8 * r * c + 500;
    const double sums = depths.parts > 1 ? 12.0 * tasks() * r * c / threads + 10000 : 0;
    return ceil_div(tasks(), threads) * task + sums;
  }

  // Tries finer cuts than the caches need, to keep the threads busy.
  void share_out(int64_t threads) {
    rows = at_most(kTallest, m, kStrip);
    columns = at_most(method == Method::streamed ? 16 * kColumns : kColumns, n,
                      simd::panel_of(simd::isa()));
    depths = at_most(kDeepest, k, 16);
    const auto finer = [threads](Cut cut) {
      std::vector<Cut> cuts;
      for (const int64_t most = std::min(cut.units(), cut.parts * threads); cut.parts <= most;
           cut.parts += ceil_div(cut.parts, 8))
        cuts.push_back(cut);
      return cuts;
    };
    const std::vector<Cut> all[] = {finer(rows), finer(columns), finer(depths)};
    const int64_t most_tasks = std::max(2 * tasks(), tasks() + 8 * threads);
    std::tuple best(rows, columns, depths);
    double least = time(threads);
    for (const Cut& r : all[0])
      for (const Cut& c : all[1])
        for (const Cut& d : all[2]) {
          rows = r, columns = c, depths = d;
          if (tasks() > most_tasks) break;
          if (const double t = time(threads); t < 0.99 * least) least = t, best = {r, c, d};
        }
    std::tie(rows, columns, depths) = best;
  }

  // Which of an operand's matrices a cell of the batch reads.
  int64_t matrix(const Shape& own, int64_t cell) const {
    int64_t index = 0, step = 1;
    for (size_t i = batch.size(); i-- > 0; cell /= batch[i], step *= own[i])
      index += cell % batch[i] % own[i] * step;
    return index;
  }

  // A spare cache line keeps neighbours out of each other's sets.
  int64_t panel_size() const { return std::min(kDepth, k) * columns.unit + 16; }
  int64_t strip_size() const { return round_up(std::min(kDepth, k) * kStrip, 16) + 16; }
  int64_t panels_size() const { return ceil_div(columns.longest(), columns.unit) * panel_size(); }
  // A transposed a is read in place while its columns are near, and spread over the cache's sets.
  bool packs_a() const { return a_column > 400 || a_column % 64 == 0; }
  int64_t scratch() const {
    if (method != Method::packed) return 0;
    return panels_size() + packs_a() * kRows / kStrip * strip_size();
  }

  // One block of the inner axis. Each chunk of rows fetches what the next one reads.
  void multiply_packed(const simd::Product& whole, float* panels) const {
    (b_column == 1 ? loops().pack : loops().pack_turned)(
        {whole.b, std::max(b_row, b_column), whole.k, whole.n, panels, panel_size()});
    const Cut chunks = at_most(a_column > 1 ? kRows : kRows / 4, whole.m, kStrip);
    for (int64_t chunk = 0; chunk < chunks.parts; ++chunk) {
      const auto [row, count] = chunks[chunk];
      simd::Product p = whole;
      p.a += row * a_row, p.c += row * n, p.m = count;
      p.b = panels, p.b_row = columns.unit;
      const bool last = chunk + 1 == chunks.parts;
      simd::Packed packed{kStrip * a_row, panel_size(), {p.a + count * a_row, count, a_row, 1}, {}};
      if (a_row == p.k) packed.a = {packed.a.first, ceil_div(count, 16), 16 * a_row, 16};
      if (a_column > 1)
        packed.a = {last ? whole.a + p.k * a_column : packed.a.first, count / 16 + 2, 16, a_column};
      else if (last && a_row != p.k)
        packed.a.runs = 0;
      if (last && b_column == 1 && p.k < k)
        packed.b = {whole.b + p.k * b_row, p.n / 16 + 1, 16, b_row};
      if (packs_a()) {
        float* strips = panels + panels_size();
        loops().pack_strips({p.a, a_column, p.k, count, strips, strip_size()});
        p.a = strips, p.a_column = kStrip, packed.a_strip = strip_size();
      }
      loops().multiply_packed(p, packed);
    }
  }

  // Each share of the inner axis has its own copy of the result in `sums`.
  void run(int64_t task, const float* a, const float* b, const float* bias, float* sums,
           float* scratch) const {
    const auto next = [&](int64_t count) { return std::exchange(task, task / count) % count; };
    const Range column = columns[next(columns.parts)], row = rows[next(rows.parts)];
    const int64_t share = next(depths.parts), cell = task;
    const Range depth = depths[share];
    a += matrix(a_batch, cell) * m * k + row.first * a_row;
    b += matrix(b_batch, cell) * k * n + column.first * b_column;
    float* c = sums + ((share * product(batch) + cell) * m + row.first) * n + column.first;
    const int64_t deepest = method == Method::dots                       ? 8 * kDepth
                            : method == Method::streamed && n > kColumns ? (m <= kStrip ? 8 : 32)
                                                                         : kDepth;
    const Cut blocks = at_most(deepest, depth.count, std::min<int64_t>(deepest, 16));
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const auto [offset, count] = blocks[block];
      const int64_t at = depth.first + offset;
      simd::Product p{a + at * a_column,
                      b + at * b_row,
                      c,
                      row.count,
                      column.count,
                      count,
                      a_row,
                      a_column,
                      method == Method::dots ? b_column : b_row,
                      n,
                      block > 0};
      if (bias && at == 0) p.bias = bias + column.first;
      if (method == Method::packed)
        multiply_packed(p, scratch);
      else
        (method == Method::dots ? loops().dots : loops().multiply)(p);
    }
  }
};

// The operand in float32: itself, or a copy at this offset in the scratch memory.
const float* widened(const Call& call, size_t input, const Layout& layout, size_t copy) {
  if (!layout.half()) return call.in(input);
  const uint16_t* from = call.in<uint16_t>(input);
  float* to = call.temporary(copy);
  parallel_spans(layout.count(), [=](int64_t at, int64_t count) {
    for (int64_t i = at; i < at + count; ++i) to[i] = std::bit_cast<float>(uint32_t{from[i]} << 16);
  });
  return to;
}

}  // namespace

Kernel general_matmul(const Matmul& p) {
  const int64_t threads = p.problem.device.threads, count = product(p.batch) * p.m * p.n;
  const Plan plan(p, threads);
  const int64_t shares = plan.depths.parts, room = plan.scratch();
  const int64_t work = plan.rows.longest() * plan.columns.longest() * plan.depths.longest() / 8;
  Kernel kernel = p.kernel("kancil:product");
  kernel.tasks = plan.tasks();
  kernel.reserve(std::min(threads, kernel.tasks) > 1 ? threads * room : room);
  const size_t copies = kernel.reserve(shares > 1 ? shares * count : 0);
  const Layout a = kernel.inputs[0], b = kernel.inputs[1];
  const size_t wide_a = kernel.reserve(a.half() ? a.count() : 0);
  const size_t wide_b = kernel.reserve(b.half() ? b.count() : 0);
  kernel.run = [=, biased = p.biased](const Call& call) {
    const float* sides[] = {widened(call, 0, a, wide_a), widened(call, 1, b, wide_b)};
    float* sums = shares > 1 ? call.temporary(copies) : call.out(0);
    parallel_for(plan.tasks(), work + 64, [&](int64_t task, int thread) {
      plan.run(task, sides[plan.swapped], sides[!plan.swapped], biased ? call.in(2) : nullptr, sums,
               call.temporary(0) + thread * room);
    });
    if (shares > 1) sum_parts(call.out(0), sums, shares, count);
  };
  return kernel;
}

}  // namespace kancil
