#include "kernels/product/product.h"

#include <utility>

#include "kernels/product/plan.h"

namespace kancil {
namespace {

constexpr float kOne = 1;
const View kOnes{&kOne, {0}, {0}};

// The block of b that a thread has packed or cached, which its next task may need too.
struct alignas(64) Held {
  const void* b;
  int64_t depth, width;
  bool operator==(const Held&) const = default;
};

// Threads' memories are a page apart, or a core's prefetcher would keep taking its neighbour's.
int64_t apart(int64_t floats) { return floats ? round_up(floats, 1024) + 1024 : 0; }

struct Tasks : Plan {
  using Plan::Plan;

  View view(const Matrix& matrix, const void* data, int64_t cell) const {
    int64_t offset = 0;
    for (size_t i = batch.size(); data && i-- > 0; cell /= batch[i])
      offset += cell % batch[i] * matrix.batch[i];
    return {advance(data, offset, matrix.half), matrix.rows, matrix.columns, matrix.half};
  }

  // Each share of the inner axis sums into its own copy of the results, one below the other, with
  // the sums of b's columns as a last row. Packed copies keep the prefetcher's strides short.
  int64_t result_rows() const { return product(batch) * m + sums_columns; }
  int64_t share_size() const { return apart(result_rows() * (dots ? n : round_up(n, lanes))); }
  View copy_of_share(const float* copies, int64_t share, int64_t first_row) const {
    copies += share * share_size();
    if (dots) return {copies + first_row * n, {n}, {1}};
    return {copies + first_row * lanes, {lanes}, {1, lanes, result_rows() * lanes}};
  }

  // A spare cache line keeps neighbours out of each other's sets.
  static int64_t spaced(int64_t floats) { return round_up(floats, 32) + 16; }
  int64_t b_size() const {
    return packs_b * ceil_div(columns.longest(), lanes) * spaced(deepest * lanes);
  }
  int64_t a_size() const { return packs_a * round_up(tallest, lanes) * spaced(deepest); }

  View packed(float* room, Range depth, Range width) const {
    return {room, {lanes}, {1, lanes, spaced(deepest * lanes)}, false, depth.first, width.first};
  }

  View block_of(const View& right, const Block& at, float* room, bool held) const {
    if (!packs_b) return right;
    const View to = packed(room, at.depth, at.columns);
    if (!held) copy_block(right, to, at.depth, at.columns);
    return to;
  }

  View chunk_of(const View& left, const Block& at, float* room) const {
    if (!packs_a) return left;
    if (left.columns.step != 1) {
      const View to = packed(room, at.depth, at.rows);
      copy_block(left.turned(), to, at.depth, at.rows);
      return to.turned();
    }
    const View to{room, {spaced(deepest)}, {1}, false, at.rows.first, at.depth.first};
    copy_block(left, to, at.rows, at.depth);
    return to;
  }

  void report(const ProductData& data, int64_t cell, Range down, Range across) const {
    if (!data.finished) return;
    const View out = view(c, data.c, cell);
    const int64_t start =
        (static_cast<const char*>(out.data) - static_cast<char*>(data.c)) / (c.half ? 2 : 4);
    for (int64_t i = down.first, count; i < down.end(); i += count) {
      count = std::min(down.end(), out.run_end(i)) - i;
      for (int64_t j = across.first, width; j < across.end(); j += width) {
        const int64_t offset = start + out.offset(i, j), run = c.columns.run;
        width = std::min(across.end(), out.turned().run_end(j)) - j;
        // A whole run of each row is one stretch, if the rows are adjacent. Padding fills the last.
        if (c.rows.step == run && (width == run || (j % run == 0 && j + width == n))) {
          const int64_t left = across.end() - j;
          const int64_t runs = across.end() == n ? ceil_div(left, run) : left / run;
          data.finished(offset, runs, count * run, c.columns.jump);
          width = runs * run;
        } else {
          data.finished(offset, count, width, c.rows.step);
        }
      }
    }
  }

  void run(int64_t task, const ProductData& data, const float* copies, float* room,
           Held& held) const {
    const auto next = [&](int64_t count) { return std::exchange(task, task / count) % count; };
    const Range row = rows_of(next(rows.parts)), column = columns[next(columns.parts)];
    const int64_t share = next(shares.parts), cell = task;
    const bool direct = shares.parts == 1;
    const View left = view(a, data.a, cell), right = view(b, data.b, cell);
    const View out = direct ? view(c, data.c, cell) : copy_of_share(copies, share, cell * m);
    const Cut blocks = at_most(deepest, shares[share], depth_unit);
    const Cut chunks = at_most(tallest, row, rows.unit);
    simd::Product p{};
    p.paired = paired;
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const bool last = block + 1 == blocks.parts, finishes = direct && last;
      Block at{row, column, blocks[block]};
      const Range deeper = last ? Range{} : blocks[block + 1];
      const Held wanted{right.at(at.depth.first, column.first), at.depth.count, column.count};
      const bool fresh = std::exchange(held, wanted) != wanted;
      const View panels = block_of(right, at, room, !fresh);
      Ends f{nullptr, block ? out.data : nullptr};
      if (direct && block == 0) f = {data.bias, view(c, data.addend, cell).data};
      if (finishes) f.low = low, f.high = high;
      for (int64_t i = 0; i < chunks.parts; ++i) {
        at.rows = chunks[i];
        // After the task's last chunk comes, most likely, the one below it.
        const Range below = i + 1 < chunks.parts ? chunks[i + 1]
                            : last ? Range{row.end(), std::min(at.rows.count, m - row.end())}
                                   : Range{};
        // It fetches packed weights a panel before their first use; the next chunk of a; a part of
        // b's next block, or what its own epilogue will need; and the next chunk's addend and c.
        auto& [weights, chunk, more, addend] = p.later;
        const int64_t second = column.first + simd::panel_of(machine().isa);
        if (fresh && block + i == 0 && !packs_b && b.columns.run == lanes)
          weights = right.region(at.depth, {second, std::min(column.count, n - second)});
        chunk = below.count ? left.region(below, at.depth) : left.region(chunks[0], deeper);
        if (!last) more = right.region(Cut{deeper, 1, chunks.parts}[i], column);
        for (size_t j = 0; finishes && j < std::size(data.soon) && data.soon[j]; ++j)
          (j ? addend : more) = view(c, data.soon[j], cell).region(at.rows, column);
        if (block == 0 && f.addend) addend = view(c, data.addend, cell).region(below, column);
        const int64_t ahead = below.count ? out.rows[below.first] - out.rows[at.rows.first] : 0;
        p.c_ahead = blocks.parts == 1 ? ahead >> out.half : 0;
        const View strips = chunk_of(left, at, room + b_size());
        (dots ? multiply_by_dots : multiply_block)(p, strips, panels, out, at, f);
        if (finishes) report(data, cell, at.rows, column);
      }
      if (sums_columns && row.first == 0) {
        const View sums =
            direct ? View{data.column_sums, {0}, {1}} : copy_of_share(copies, share, m);
        multiply_block(p, kOnes, panels, sums, {{0, 1}, column, at.depth},
                       {nullptr, block ? sums.data : nullptr});
      }
    }
  }

  // Sums the copies of some rows of a cell, as a product with ones.
  void add_shares(int64_t cell, Range down, const ProductData& data, const float* copies) const {
    simd::Product p{};
    const auto add = [&](int64_t row, const View& out, const Ends& f) {
      View parts = copy_of_share(copies, 0, cell * m + row);
      parts.rows = {share_size()};
      multiply_block(p, kOnes, parts, out, {{row, 1}, {0, n}, {0, shares.parts}}, f);
    };
    const View out = view(c, data.c, cell);
    const Ends f{data.bias, view(c, data.addend, cell).data, low, high};
    for (int64_t row = down.first; row < down.end(); ++row) add(row, out, f);
    report(data, cell, down, {0, n});
    if (sums_columns && down.first == 0) add(m, {data.column_sums, {0}, {1}}, {});
  }
};

}  // namespace

Matrix Matrix::packed(int64_t depth) {
  const int64_t lanes = machine().lanes;
  return {{lanes}, {1, lanes, depth * lanes}};
}

ProductRun plan_product(const ProductProblem& problem, int threads, Kernel& kernel) {
  const Tasks t(problem, threads);
  const int64_t work = t.rows.longest() * t.columns.longest() * t.shares.longest() / 8;
  kernel.tasks = t.tasks();
  const int64_t workers = kernel.tasks > 1 ? threads : 1, room = apart(t.a_size() + t.b_size());
  const size_t holdings = kernel.reserve<Held>(workers), rooms = kernel.reserve(workers * room);
  const size_t copies = kernel.reserve(t.shares.parts > 1 ? t.shares.parts * t.share_size() : 0);
  const Cut bands{{0, t.m}, 1, std::min<int64_t>(t.m, ceil_div(4 * threads, product(t.batch)))};
  return [=](const Call& call, const ProductData& data) {
    Held* held = call.temporary<Held>(holdings);
    std::fill_n(held, workers, Held{});
    parallel_for(t.tasks(), work + 64, [&](int64_t task, int thread) {
      t.run(task, data, call.temporary(copies), call.temporary(rooms) + thread * room,
            held[thread]);
    });
    if (t.shares.parts == 1) return;
    parallel_for(product(t.batch) * bands.parts, t.shares.parts * bands.longest() * t.n,
                 [&](int64_t task, int) {
                   t.add_shares(task / bands.parts, bands[task % bands.parts], data,
                                call.temporary(copies));
                 });
  };
}

std::function<void(const Call&, ProductData)> plan_product(ProductProblem product, const Problem& p,
                                                           Kernel& kernel) {
  const std::optional<SimpleEpilogue> simple = SimpleEpilogue::of(p);
  const size_t inputs = kernel.inputs.size(), outputs = kernel.outputs.size();
  std::optional<size_t> addend;
  std::optional<Epilogue> epilogue;
  if (simple && simple->only_clips() && simple->take(kernel)) {
    product.low = simple->low(), product.high = simple->high(), addend = simple->addend;
    if (addend) kernel.may_overwrite.emplace_back(0, *addend);
  } else {
    epilogue = Epilogue::take(p, kernel);
  }
  std::vector<std::pair<bool, size_t>> soon;  // (whether it is an output, its place)
  for (size_t i = inputs; epilogue && i < kernel.inputs.size(); ++i)
    if (kernel.inputs[i] == kernel.outputs[0]) soon.emplace_back(false, i);
  for (size_t i = outputs; i < kernel.outputs.size(); ++i)
    if (kernel.outputs[i] == kernel.outputs[0]) soon.emplace_back(true, i);
  soon.resize(std::min(soon.size(), std::extent_v<decltype(ProductData::soon)>));
  return [=, run = plan_product(product, p.device.threads, kernel)](const Call& call,
                                                                    ProductData data) {
    if (addend) data.addend = call.inputs[*addend];
    if (epilogue)
      data.finished = [&](int64_t at, int64_t rows, int64_t count, int64_t pitch) {
        (*epilogue)(call, at, count, rows, pitch);
      };
    for (size_t i = 0; i < soon.size(); ++i)
      data.soon[i] = (soon[i].first ? call.outputs : call.inputs)[soon[i].second];
    run(call, data);
  };
}

}  // namespace kancil
