// Functions of one element, and of two with broadcasting. They keep their input's layout.
#include "simd/elementwise.h"

#include <bit>
#include <cmath>

#include "kernels/kernel.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

const simd::ElementwiseLoops& loops() { return simd::loops<simd::ElementwiseLoops>(); }

// The padding of packed weights cannot be cleared afterwards.
Layout workable(const Layout& layout) { return layout.padded() ? unpacked(layout) : layout; }

// The inputs are x, or for the gradient, the saved value and dy.
Kernel unary(const Problem& p) {
  const Layout layout = workable(p.inputs[0]);
  const std::string& name = p.op.text("function");
  const auto loop = loops().unary(name.c_str());
  if (!loop) fail("no function of one element is called ", name);
  const float a = p.op.number("a"), b = p.op.number("b");
  const bool gradient = p.inputs.size() == 2;
  const auto run = [=](const Call& call) {
    const bool half = layout.half();
    parallel_spans(layout.stored(), [&](int64_t at, int64_t count) {
      loop({advance(call.in(0), at, half), gradient ? advance(call.in(1), at, half) : nullptr,
            advance(call.out(0), at, half), count, a, b, half});
    });
    layout.clear_padding(call.out(0));
  };
  return {"kancil:" + name, {p.inputs.size(), layout}, {layout}, run, {{0, gradient}}};
}

// An operand's layout and steps along the result's physical axes.
std::pair<Layout, Shape> broadcast(const Layout& operand, const Shape& result, Format format) {
  Shape shape = operand.shape(), extents;
  shape.insert(shape.begin(), result.size() - shape.size(), 1);
  const bool blocked = format != Format::plain && shape[1] == result[1];
  const std::vector<Axis> axes = physical_axes(result, format);
  for (const Axis& axis : axes)
    extents.push_back(shape[axis.logical] == result[axis.logical] ? axis.extent : 1);
  Shape steps = row_major_strides(extents);
  for (size_t i = 0; i < axes.size(); ++i) steps[i] *= extents[i] > 1;
  const Layout aligned(shape, operand.type(), blocked ? format : Format::plain);
  return {Layout(operand.shape(), aligned.desc()), steps};
}

void integer_rows(char function, const simd::BinaryRows& r) {
  const auto read = [](const simd::Operand& o, int64_t row, int64_t i) {
    return static_cast<const uint32_t*>(o.data)[row * o.row_step + (o.per_element ? i : 0)];
  };
  uint32_t* out = static_cast<uint32_t*>(r.out);  // unsigned, so that overflow wraps
  for (int64_t row = 0; row < r.rows; ++row)
    for (int64_t i = 0; i < r.count; ++i) {
      const uint32_t a = read(r.left, row, i), b = read(r.right, row, i);
      *out++ = function == 'a' ? a + b : function == 's' ? a - b : function == 'm' ? a * b : a;
    }
}

// The result follows a full-size operand, one that is not plain if there is a choice. It is
// bfloat16 only if all those are.
Layout binary_result(const Problem& p) {
  std::optional<Layout> chosen;
  bool half = true;
  for (const Layout& operand : p.inputs) {
    if (operand.shape() != p.result()) continue;
    half &= operand.half();
    if (!chosen || chosen->plain()) chosen = operand;
  }
  if (!chosen) return p.op.outputs[0];
  return half || !chosen->half() ? *chosen : chosen->with(Type::f32);
}

Kernel binary(const Problem& p) {
  const std::string& name = p.op.text("function");
  std::function<void(const simd::BinaryRows&)> loop = loops().binary(name.c_str());
  if (!loop) fail("no function of two elements is called ", name);
  if (p.op.outputs[0].type() == Type::s32) loop = std::bind_front(integer_rows, name[0]);

  const auto full = [&](size_t i) { return p.shape(i) == p.result(); };
  const bool keeps_zeros = full(0) && full(1) && (name == "add" || name == "sub" || name == "mul");
  const bool flat = (full(0) || p.inputs[0].count() == 1) && (full(1) || p.inputs[1].count() == 1);
  Layout result = binary_result(p);
  if (!keeps_zeros) result = flat ? workable(result) : unpacked(result);

  Kernel kernel{"kancil:" + name, {}, {result}};
  Odometer<2> outer;
  if (flat) {
    for (size_t i : {0, 1}) {
      const Layout& given = p.inputs[i];
      if (!full(i))
        kernel.inputs.emplace_back(given.shape(), given.type());
      else
        kernel.inputs.push_back(result.format() ? result.with(given.type()) : result);
    }
    outer.push(result.stored(), {full(0), full(1)});
  } else {
    const Format format = *result.format();
    const auto [left, left_steps] = broadcast(p.inputs[0], p.result(), format);
    const auto [right, right_steps] = broadcast(p.inputs[1], p.result(), format);
    kernel.inputs = {left, right};
    size_t i = 0;
    for (const Axis& axis : physical_axes(p.result(), format)) {
      outer.push(axis.extent, {left_steps[i], right_steps[i]});
      ++i;
    }
  }
  for (size_t i : {1, 0})
    if (kernel.inputs[i] == result) kernel.may_overwrite[0] = i;

  // A task is several short rows, or part of a long one.
  const auto columns = outer.pop(), rows = outer.pop();
  const int64_t width = std::min<int64_t>(columns.extent, 8192), height = 8192 / width;
  const int64_t across = ceil_div(columns.extent, width), down = ceil_div(rows.extent, height);
  const std::array<bool, 2> half = {kernel.inputs[0].half(), kernel.inputs[1].half()};
  kernel.run = [=](const Call& call) {
    const int64_t tasks = outer.count() * down * across;
    parallel_for(tasks, ceil_div(result.stored(), tasks), [&](int64_t task, int) {
      const int64_t index = task / across / down;
      const int64_t row = task / across % down * height, column = task % across * width;
      const auto offsets = outer.at(index);
      const auto operand = [&](size_t i) -> simd::Operand {
        const int64_t at = offsets[i] + row * rows.steps[i] + column * columns.steps[i];
        return {advance(call.in(i), at, half[i]), rows.steps[i], columns.steps[i] != 0, half[i]};
      };
      const int64_t at = (index * rows.extent + row) * columns.extent + column;
      loop({operand(0), operand(1), advance(call.out(0), at, result.half()),
            std::min(height, rows.extent - row), std::min(width, columns.extent - column),
            result.half()});
    });
    if (!keeps_zeros) result.clear_padding(call.out(0));
  };
  return kernel;
}

// With an input, and a value of zero, the result takes that input's layout.
Kernel fill(const Problem& p) {
  const double value = p.op.number("value");
  const bool follows = !p.inputs.empty() && value == 0;
  const Layout layout = follows ? p.inputs[0].with(p.op.outputs[0].type()) : p.op.outputs[0];
  const int32_t bits = layout.type() == Type::s32
                           ? static_cast<int32_t>(value)
                           : std::bit_cast<int32_t>(static_cast<float>(value));
  return {"kancil:fill", p.inputs, {layout}, [=](const Call& call) {
            parallel_spans(layout.stored(), [&](int64_t at, int64_t count) {
              std::fill_n(call.out<int32_t>(0) + at, count, bits);
            });
          }};
}

Kernel cast(const Problem& p) {
  const int64_t count = p.inputs[0].count();
  Kernel kernel{"kancil:cast", p.inputs, p.op.outputs};
  kernel.fallible = p.op.outputs[0].type() == Type::s32;
  kernel.run = [count, to_integer = kernel.fallible](const Call& call) {
    if (!to_integer) return void(std::copy_n(call.in<int32_t>(0), count, call.out(0)));
    std::transform(call.in(0), call.in(0) + count, call.out<int32_t>(0), [](float value) {
      if (!(value >= -0x1p31f && value < 0x1p31f)) fail("cast: ", value, " does not fit in int32");
      return static_cast<int32_t>(value);
    });
  };
  return kernel;
}

const Family kUnary("unary", 1, unary), kUnaryBackward("unary_backward", 1, unary);
const Family kBinary("binary", 2, binary), kFill("fill", 1, fill), kCast("cast", 0, cast);

}  // namespace
}  // namespace kancil
