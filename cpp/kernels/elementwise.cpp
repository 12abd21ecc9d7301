// Functions of one element, and of two with broadcasting. They keep their input's layout.
#include "simd/elementwise.h"

#include <bit>
#include <cmath>

#include "kernels/broadcast.h"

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
  // Without AVX-512, a value that fits its threads' shares of the cache is best left there.
  const bool stays = !gradient && machine().isa != simd::Isa::avx512 &&
                     int64_t(layout.bytes()) < p.device.threads * machine().l3_share;
  const auto run = [=](const Call& call) {
    const bool half = layout.half();
    const bool streams = !stays && outgrows_cache(layout) && call.out(0) != call.in(gradient);
    parallel_spans(layout.stored(), [&](int64_t at, int64_t count) {
      loop({advance(call.in(0), at, half), gradient ? advance(call.in(1), at, half) : nullptr,
            advance(call.out(0), at, half), count, a, b, half, streams});
    });
    layout.clear_padding(call.out(0));
  };
  return {"kancil:" + name, {p.inputs.size(), layout}, {layout}, run, {{0, gradient}}};
}

// False if some element has no result.
using RowsLoop = std::function<bool(const simd::BinaryRows&)>;

template <class Left, class Right, class Out, class Function, class Check>
RowsLoop scalar_rows(Function function, Check is_valid) {
  return [=](const simd::BinaryRows& r) {
    const auto read = []<class T>(T, const simd::Operand& o, int64_t row, int64_t i) {
      return static_cast<const T*>(o.data)[row * o.row_step + (o.per_element ? i : 0)];
    };
    Out* out = static_cast<Out*>(r.out);
    bool valid = true;
    for (int64_t row = 0; row < r.rows; ++row)
      for (int64_t i = 0; i < r.count; ++i) {
        const auto value = function(read(Left{}, r.left, row, i), read(Right{}, r.right, row, i));
        valid &= is_valid(value);
        *out++ = value;
      }
    return valid;
  };
}

// What a function of two int32, computed in 64 bits, gives where it would divide by zero.
constexpr int64_t kUndefined = INT64_MIN;

bool fits_int32(int64_t value) { return value == static_cast<int32_t>(value); }

// Whether the quotient, rounded toward zero, is above the true one.
bool rounds_up(int64_t a, int64_t b) { return a % b && (a < 0) != (b < 0); }

// Rounded toward zero. It stops at the first power that does not fit in int32.
int64_t integer_power(int64_t base, int64_t exponent) {
  if (base == 0) return exponent < 0 ? kUndefined : exponent == 0;
  if (base == 1 || base == -1) return exponent % 2 ? base : 1;
  int64_t power = exponent >= 0;
  for (; exponent > 0 && fits_int32(power); --exponent) power *= base;
  return power;
}

// In 64 bits, and then wrapped to 32 unless it must be `exact`.
RowsLoop integer_arithmetic(const std::string& name, bool exact) {
  using Wide = int64_t;
  const auto rows = [=](auto function) {
    return exact ? scalar_rows<int32_t, int32_t, int32_t>(function,
                                                          [](Wide y) { return fits_int32(y); })
                 : scalar_rows<int32_t, int32_t, int32_t>(function,
                                                          [](Wide y) { return y != kUndefined; });
  };
  const auto dividing = [=](auto function) {
    return rows([=](Wide a, Wide b) { return b ? function(a, b) : kUndefined; });
  };
  if (name == "add") return rows(std::plus<Wide>());
  if (name == "sub") return rows(std::minus<Wide>());
  if (name == "mul" || name == "mul_or_zero") return rows(std::multiplies<Wide>());
  if (name == "max") return rows([](Wide a, Wide b) { return std::max(a, b); });
  if (name == "min") return rows([](Wide a, Wide b) { return std::min(a, b); });
  if (name == "left") return rows([](Wide a, Wide) { return a; });
  if (name == "pow") return rows(integer_power);
  if (name == "trunc_div") return dividing(std::divides<Wide>());
  if (name == "fmod") return dividing(std::modulus<Wide>());
  if (name == "mod") return dividing([](Wide a, Wide b) { return a % b + b * rounds_up(a, b); });
  if (name != "floor_div") return nullptr;
  return dividing([](Wide a, Wide b) { return a / b - rounds_up(a, b); });
}

// Why a function of integers can have no result, or null if it always has one.
const char* integer_fault(const std::string& name, bool exact) {
  if (name == "mod" || name == "fmod" || (name == "floor_div" && !exact))
    return "integer division by zero";
  if (!exact) return nullptr;
  return name == "pow" || name.ends_with("_div")
             ? "integer division by zero, or a result that does not fit in int32"
             : "a result does not fit in int32";
}

// In double, which holds every int32 and every float32.
template <class Left, class Right>
RowsLoop exact_comparison(const std::string& name) {
  const auto rows = [](auto function) {
    return scalar_rows<Left, Right, float>(function, [](bool) { return true; });
  };
  if (name == "less") return rows(std::less<double>());
  if (name == "less_equal") return rows(std::less_equal<double>());
  if (name == "equal") return rows(std::equal_to<double>());
  return name == "not_equal" ? rows(std::not_equal_to<double>()) : nullptr;
}

bool is_integer(const Layout& layout) { return layout.type() == Type::s32; }

RowsLoop binary_loop(const Problem& p, const std::string& name) {
  const bool left = is_integer(p.inputs[0]), right = is_integer(p.inputs[1]);
  if (is_integer(p.op.outputs[0])) return integer_arithmetic(name, p.op.name == "exact");
  if (left && right) return exact_comparison<int32_t, int32_t>(name);
  if (left) return exact_comparison<int32_t, float>(name);
  if (right) return exact_comparison<float, int32_t>(name);
  const auto loop = loops().binary(name.c_str());
  if (!loop) return nullptr;
  return [loop](const simd::BinaryRows& rows) { return loop(rows), true; };
}

Kernel binary(const Problem& given) {
  Problem p = given;
  const bool integers = std::ranges::any_of(p.inputs, is_integer);
  if (integers)
    for (Layout& x : p.inputs) x = Layout(x.shape(), x.half() ? Type::f32 : x.type());
  const std::string& name = p.op.text("function");
  const RowsLoop loop = binary_loop(p, name);
  if (!loop) fail("no function of two elements is called ", name);

  const auto full = [&](size_t i) { return p.shape(i) == p.result(); };
  const bool keeps_zeros = full(0) && full(1) && (name == "add" || name == "sub" || name == "mul");
  const bool flat = Broadcast::is_flat(p.inputs, p.result());
  Layout result = integers ? p.op.outputs[0] : Broadcast::followed(p.inputs, p.op.outputs[0]);
  if (!keeps_zeros) result = flat ? workable(result) : unpacked(result);

  const Broadcast broadcast(p.inputs, result);
  Kernel kernel{"kancil:" + name, broadcast.layouts, {result}};
  const char* fault = integers ? integer_fault(name, p.op.name == "exact") : nullptr;
  kernel.fallible = fault;
  for (size_t i : {0, 1})
    if (kernel.inputs[i] == result) kernel.may_overwrite.emplace_back(0, i);
  kernel.run = [=](const Call& call) {
    std::atomic<bool> failed = false;
    broadcast.all(call.inputs, INT64_MAX, [&](const Broadcast::Tile& tile) {
      if (!loop({tile.operands[0], tile.operands[1], advance(call.out(0), tile.at, result.half()),
                 tile.rows, tile.count, result.half()}))
        failed = true;
    });
    if (failed) fail(name, ": ", fault);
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
const Family kBinary("binary", 2, binary), kExact("exact", 2, binary);
const Family kFill("fill", 1, fill), kCast("cast", 0, cast);

}  // namespace
}  // namespace kancil
