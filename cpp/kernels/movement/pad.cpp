// Padding with a tensor's own elements, and its gradient. It keeps the layout where it can.
#include <cstring>

#include "kernels/kernel.h"

namespace kancil {
namespace {

enum class Mode { edge, wrap, reflect };

// One axis in memory order.
struct Side {
  int64_t narrow, wide, before;

  int64_t source(int64_t place, Mode mode) const {
    const int64_t at = place - before;
    if (at >= 0 && at < narrow) return at;
    if (mode == Mode::edge || narrow == 1) return at < 0 ? 0 : narrow - 1;
    const int64_t period = mode == Mode::wrap ? narrow : 2 * narrow - 2;
    const int64_t turn = (at % period + period) % period;
    return turn < narrow ? turn : period - turn;
  }
};

// Memory is (slab, the other sides up to the last padded one, that side, cell).
struct Plan {
  Mode mode;
  int64_t slabs = 1, rows = 1, narrow_rows = 1, cell = 1;
  std::vector<Side> outer = {};
  Side last = {1, 1, 0};

  Plan(const Request& op, const Shape& narrow, const Shape& wide, Format format) {
    const std::string& name = op.text("mode");
    mode = name == "edge" ? Mode::edge : name == "wrap" ? Mode::wrap : Mode::reflect;
    const Shape before = op.integers("before");
    for (const auto [i, extent] : physical_axes(narrow, format))
      if (const Side side{extent, extent + wide[i] - narrow[i], before[i]};
          outer.empty() && side.wide == extent)
        slabs *= extent;
      else
        outer.push_back(side);
    for (; !outer.empty() && last.wide == last.narrow; outer.pop_back())
      cell *= last.narrow, last = outer.back();
    for (const Side& side : outer) rows *= side.wide, narrow_rows *= side.narrow;
  }

  // Calls body(offset in the narrow tensor, offset in the wide one, count) over one wide row.
  template <class Body>
  void each_run(int64_t row, Body body) const {
    int64_t source = 0, step = 1, rest = row;
    for (auto side = outer.rbegin(); side != outer.rend(); rest /= side++->wide)
      source += side->source(rest % side->wide, mode) * step, step *= side->narrow;
    const int64_t from = (rest * step + source) * last.narrow, to = row * last.wide;
    for (int64_t i = 0; i < last.wide;) {
      const int64_t count = i == last.before ? last.narrow : 1;
      body((from + last.source(i, mode)) * cell, (to + i) * cell, count * cell);
      i += count;
    }
  }
};

Kernel pad(const Problem& p) {
  const bool backward = p.op.flag("backward");
  const Shape &narrow = backward ? p.result() : p.shape(0),
              &wide = backward ? p.shape(0) : p.result();
  const Format format = narrow.size() > 2 && narrow[1] == wide[1]
                            ? p.inputs[0].format().value_or(Format::plain)
                            : Format::plain;
  const Type type = backward ? Type::f32 : p.inputs[0].type();
  Kernel kernel{"kancil:pad", {{p.shape(0), type, format}}, {{p.result(), type, format}}};
  const Plan plan(p.op, narrow, wide, format);
  const int64_t row = plan.last.wide * plan.cell;
  kernel.run = [=, size = size_of(type)](const Call& call) {
    if (!backward)
      return parallel_for(plan.slabs * plan.rows, row, [&](int64_t task, int) {
        plan.each_run(task, [&](int64_t from, int64_t to, int64_t count) {
          std::byte* y = call.out<std::byte>(0) + to * size;
          const std::byte* x = call.in<std::byte>(0) + from * size;
          count* size == 4 ? std::memcpy(y, x, 4) : std::memcpy(y, x, count * size);
        });
      });
    const int64_t slab = plan.narrow_rows * plan.last.narrow * plan.cell;
    parallel_for(plan.slabs, plan.rows * row, [&](int64_t task, int) {
      std::fill_n(call.out(0) + task * slab, slab, 0.f);
      for (int64_t i = 0; i < plan.rows; ++i)
        plan.each_run(task * plan.rows + i, [&](int64_t to, int64_t from, int64_t count) {
          float* __restrict dx = call.out(0) + to;
          const float* __restrict dy = call.in(0) + from;
          for (int64_t j = 0; j < count; ++j) dx[j] += dy[j];
        });
    });
  };
  return kernel;
}

const Family kPad("pad", 1, pad);

}  // namespace
}  // namespace kancil
