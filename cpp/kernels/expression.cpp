// An expression with no kernel around it. Some of its results may be sums.
#include "kernels/evaluator.h"
#include "kernels/reduce.h"

namespace kancil {
namespace {

using Tile = Broadcast::Tile;

// Cuts each plane of the result into tasks: a few tiles, one below the other.
struct Grid {
  struct Task {
    int64_t plane, cut_down, cut_across, row, column;
  };

  Grid(const Broadcast& walk, int64_t tile)
      : rows(walk.rows.extent),
        columns(walk.columns.extent),
        width(std::min(columns, tile)),
        height(std::min(rows, tile / width * 16)),
        cuts_down(ceil_div(rows, height)),
        cuts_across(ceil_div(columns, width)),
        tasks(walk.planes.count() * cuts_down * cuts_across) {}

  Task task(int64_t index) const {
    const int64_t across = index % cuts_across, down = index / cuts_across % cuts_down;
    return {index / cuts_across / cuts_down, down, across, down * height, across * width};
  }

  // Calls body(begin, end) for the task's runs of memory.
  template <class Body>
  void each_run(const Task& t, Body body) const {
    const int64_t first = (t.plane * rows + t.row) * columns + t.column;
    const int64_t end = first + std::min(height, rows - t.row) * columns;
    if (cuts_across == 1) return body(first, end);
    for (int64_t at = first; at < end; at += columns)
      body(at, at + std::min(width, columns - t.column));
  }

  int64_t rows, columns, width, height, cuts_down, cuts_across, tasks;
};

// A sum as the tasks leave it. Each has cells of its own, so the threads do not change the order.
struct Partial {
  Partial(const Evaluator::Sum& sum, const Broadcast& walk, const Grid& grid, size_t operand,
          Kernel& kernel)
      : sum(sum),
        across(walk.columns.steps[operand] == 0),
        down(walk.rows.steps[operand] == 0),
        width(across ? grid.cuts_across : walk.columns.extent),
        height(down ? grid.cuts_down : walk.rows.extent),
        cells(kernel.reserve(walk.planes.count() * height * width)),
        rest(axes(walk, operand), kernel) {}

  std::vector<Reduction::Axis> axes(const Broadcast& walk, size_t operand) const {
    std::vector<Reduction::Axis> all;
    for (const auto& wheel : walk.planes.wheels())
      all.push_back({wheel.extent, wheel.steps[operand] == 0});
    all.insert(all.end(), {{height, down}, {width, across}});
    return all;
  }

  // `row` is the tile's first within its task.
  void add(const Call& call, const Grid::Task& task, int64_t row, const Tile& tile,
           const float* values) const {
    const auto sum_rows = simd::loops<simd::ElementwiseLoops>().sum;
    const int64_t line = task.plane * height + (down ? task.cut_down : task.row + row);
    float* to = call.temporary(cells) + line * width + (across ? task.cut_across : task.column);
    const bool adds = down && row > 0;
    alignas(64) float term[Evaluator::kTile];
    float* out = adds ? term : to;
    const int64_t rows = down ? 1 : tile.rows, count = across ? 1 : tile.count;
    const int64_t each = tile.rows * tile.count / (rows * count);
    for (int64_t i = 0; i < rows; ++i)
      sum_rows({values + i * tile.count, out + i * width, each, count, count, 1, false});
    for (int64_t i = 0; adds && i < count; ++i) to[i] += term[i];
  }

  Evaluator::Sum sum;
  bool across, down;  // whether it sums along the rows, and over them
  int64_t width, height;
  size_t cells;
  Reduction rest;
};

Layout result_layout(const Problem& p, const Shape& shape) {
  const Layout followed = Broadcast::followed(p.inputs, Layout(shape));
  const bool sums_padding = std::ranges::any_of(p.op.outputs, [&](const Layout& y) {
    return followed.padded() && shape.size() > 1 && (y.shape()[1] != shape[1] || y.count() == 1);
  });
  if (sums_padding) return Layout(shape);
  const bool flat = Broadcast::is_flat(p.inputs, shape) && Broadcast::is_flat(p.op.outputs, shape);
  const bool alike = std::ranges::all_of(
      p.inputs, [&](const Layout& x) { return x.type() == followed.type() || x.shape() != shape; });
  return flat && alike && !followed.padded() && !followed.half() ? followed : unpacked(followed);
}

// It reads operands with gaps, such as the halves of a gated layer, but writes none.
Kernel expression(const Problem& given) {
  std::vector<Layout> outputs;
  for (const Layout& wish : given.op.outputs) outputs.emplace_back(wish.shape());
  const Request op = given.op.wishing(outputs);
  Problem p{given.device, op, given.inputs};
  for (Layout& x : p.inputs) x = x.compact();
  const Shape shape = p.op.integers("shape");
  const Layout result = result_layout(p, shape);
  std::vector<Layout> tensors = given.inputs;
  tensors.insert(tensors.begin(), result);
  const Evaluator evaluator(*p.op.expression("expression"), tensors, shape);
  const size_t inputs = p.inputs.size();
  for (const auto& sum : evaluator.sums) tensors.push_back(p.op.outputs[sum.output]);
  const Broadcast walk(tensors, result);
  const Grid grid(walk, evaluator.tile);

  Kernel kernel{"kancil:expression", {&walk.layouts[1], &walk.layouts[inputs] + 1}, {}};
  for (const Type type : evaluator.types) kernel.outputs.push_back(result.with(type));
  std::vector<Partial> partials;
  for (const auto& sum : evaluator.sums) {
    const size_t operand = 1 + inputs + partials.size();
    kernel.outputs[sum.output] = walk.layouts[operand];
    partials.emplace_back(sum, walk, grid, operand, kernel);
  }
  for (size_t output = 0; output < kernel.outputs.size(); ++output)
    for (size_t i = 0; i < inputs; ++i)
      if (kernel.inputs[i] == kernel.outputs[output] && evaluator.may_overwrite(output, 1 + i))
        kernel.may_overwrite.emplace_back(output, i);
  kernel.run = [=, outputs = kernel.outputs](const Call& call) {
    void* data[Broadcast::kMostOperands];
    std::fill(std::begin(data), std::end(data), call.inputs[0]);  // the others are never read
    std::copy_n(call.inputs, inputs, data + 1);
    parallel_for(grid.tasks, grid.height * grid.width, [&](int64_t index, int) {
      const Grid::Task task = grid.task(index);
      Evaluator::Frame frame;
      int64_t row = 0;
      grid.each_run(task, [&](int64_t begin, int64_t end) {
        walk.each(data, begin, end, evaluator.tile, [&](const Tile& tile) {
          evaluator.evaluate(tile, call.outputs, frame);
          for (const Partial& partial : partials)
            partial.add(call, task, row, tile,
                        static_cast<const float*>(frame.values[partial.sum.value].data));
          row += tile.rows;
        });
      });
    });
    for (const Partial& part : partials)
      part.rest(call, {call.temporary(part.cells), call.out(part.sum.output), 0, 0, 0,
                       part.sum.scale, false});
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].clear_padding(call.out(i));
  };
  return kernel;
}

const Family kExpression("expression", Family::kAll, expression, Family::kStrides);

}  // namespace
}  // namespace kancil
