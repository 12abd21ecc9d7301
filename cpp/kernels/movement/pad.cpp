// Padding, and its gradient. It keeps the layout where it can.
#include <bit>
#include <cstring>

#include "kernels/kernel.h"

namespace kancil {
namespace {

enum class Mode { constant, edge, wrap, reflect };

// One axis in memory order.
struct Side {
  int64_t narrow, wide, before;

  bool inside(int64_t place) const { return place >= before && place < before + narrow; }

  int64_t source(int64_t place, Mode mode) const {
    const int64_t at = place - before;
    if (inside(place) || mode == Mode::constant) return at;
    if (mode == Mode::edge || narrow == 1) return at < 0 ? 0 : narrow - 1;
    const int64_t period = mode == Mode::wrap ? narrow : 2 * narrow - 2;
    const int64_t turn = (at % period + period) % period;
    return turn < narrow ? turn : period - turn;
  }
};

// Memory is (slab, the other sides up to the last padded one, that side, cell).
struct Plan {
  Mode mode;
  int64_t slabs = 1, rows = 1, cell = 1;
  std::vector<Side> outer = {};
  Side last = {1, 1, 0};

  Plan(const Request& op, const Shape& narrow, const Shape& wide, Format format) {
    const std::string& name = op.text("mode");
    mode = name == "edge"      ? Mode::edge
           : name == "wrap"    ? Mode::wrap
           : name == "reflect" ? Mode::reflect
                               : Mode::constant;
    const Shape before = op.integers("before");
    for (const auto [i, extent] : physical_axes(narrow, format))
      if (const Side side{extent, extent + wide[i] - narrow[i], before[i]};
          outer.empty() && side.wide == extent)
        slabs *= extent;
      else
        outer.push_back(side);
    for (; !outer.empty() && last.wide == last.narrow; outer.pop_back())
      cell *= last.narrow, last = outer.back();
    for (const Side& side : outer) rows *= side.wide;
  }

  // Over one wide row, calls own(offset in the narrow tensor, offset in the wide one, count) for
  // the tensor itself, and added likewise for the padding.
  template <class Own, class Added>
  void each_run(int64_t row, Own own, Added added) const {
    int64_t source = 0, step = 1, rest = row;
    bool inside = true;
    for (auto side = outer.rbegin(); side != outer.rend(); rest /= side++->wide) {
      source += side->source(rest % side->wide, mode) * step, step *= side->narrow;
      inside &= side->inside(rest % side->wide);
    }
    const int64_t from = (rest * step + source) * last.narrow, to = row * last.wide;
    for (int64_t i = 0; i < last.wide;) {
      const int64_t count = last.inside(i) ? last.narrow : 1;
      const int64_t a = (from + last.source(i, mode)) * cell, b = (to + i) * cell;
      inside&& last.inside(i) ? own(a, b, count * cell) : added(a, b, count * cell);
      i += count;
    }
  }
};

template <class T>
void extend(const Plan& plan, const T* x, T* y, T fill) {
  const auto copy = [&](int64_t from, int64_t to, int64_t count) {
    count == 1 ? void(y[to] = x[from]) : void(std::memcpy(y + to, x + from, count * sizeof(T)));
  };
  parallel_for(plan.slabs * plan.rows, plan.last.wide * plan.cell, [&](int64_t row, int) {
    plan.each_run(row, copy, [&](int64_t from, int64_t to, int64_t count) {
      plan.mode == Mode::constant ? void(std::fill_n(y + to, count, fill)) : copy(from, to, count);
    });
  });
}

void fold(const Plan& plan, const float* __restrict dy, float* __restrict dx) {
  const auto skip = [](int64_t, int64_t, int64_t) {};
  const auto copy = [&](int64_t to, int64_t from, int64_t count) {
    std::copy_n(dy + from, count, dx + to);
  };
  const auto add = [&](int64_t to, int64_t from, int64_t count) {
    for (int64_t j = 0; j < count; ++j) dx[to + j] += dy[from + j];
  };
  parallel_for(plan.slabs, plan.rows * plan.last.wide * plan.cell, [&](int64_t slab, int) {
    for (int64_t i = 0; i < plan.rows; ++i) plan.each_run(slab * plan.rows + i, copy, skip);
    for (int64_t i = 0; i < plan.rows && plan.mode != Mode::constant; ++i)
      plan.each_run(slab * plan.rows + i, skip, add);
  });
}

Kernel pad(const Problem& p) {
  const bool backward = p.op.flag("backward");
  const Shape &narrow = backward ? p.result() : p.shape(0),
              &wide = backward ? p.shape(0) : p.result();
  const double value = p.op.number("value");
  const Format format = value == 0 && narrow.size() > 2 && narrow[1] == wide[1]
                            ? p.inputs[0].format().value_or(Format::plain)
                            : Format::plain;
  const Type type =
      backward || (value != 0 && size_of(p.inputs[0].type()) == 2) ? Type::f32 : p.inputs[0].type();
  Kernel kernel{"kancil:pad", {{p.shape(0), type, format}}, {{p.result(), type, format}}};
  const Plan plan(p.op, narrow, wide, format);
  const int32_t bits = type == Type::s32 ? static_cast<int32_t>(value)
                                         : std::bit_cast<int32_t>(static_cast<float>(value));
  kernel.run = [=](const Call& call) {
    if (backward) return fold(plan, call.in(0), call.out(0));
    if (size_of(type) == 2)
      return extend<int16_t>(plan, call.in<int16_t>(0), call.out<int16_t>(0), 0);
    extend(plan, call.in<int32_t>(0), call.out<int32_t>(0), bits);
  };
  return kernel;
}

const Family kPad("pad", 1, pad);

}  // namespace
}  // namespace kancil
