#include "simd/elementwise.h"

#include "simd/powers.h"
#include "simd/trigonometry.h"

namespace kancil::simd {
namespace {

// AMD's processors with AVX2 alone follow these few streams 7% faster unaided.
template <class... T>
KANCIL_INLINE void fetch_if_wide(const T*... streams) {
  if (kIsa == Isa::avx512) fetch_ahead(streams...);
}

// As `each_vector`, with a line of each stream ahead fetched for each line of floats.
template <class Body>
KANCIL_INLINE void each_vector(const UnarySpan& span, Body body) {
  int64_t i = 0;
  const auto *first = static_cast<const float*>(span.ahead[0]),
             *second = static_cast<const float*>(span.ahead[1]),
             *third = static_cast<const float*>(span.ahead[2]);
  for (const int64_t end = first ? span.count - 15 : 0; i < end; i += 16) {
    __builtin_prefetch(first + i, 0, 2), __builtin_prefetch(second + i, 0, 2),
        __builtin_prefetch(third + i, 0, 2);
    for (int k = 0; k < 16; k += W) body(i + k, W);
  }
  each_vector(span.count - i, [=](int64_t k, int n) { body(i + k, n); });
}

template <auto kValue, auto kGradient>
[[gnu::flatten]] void unary_span(const UnarySpan& span) {
  with_type(span.half, [&]<class T>(T) {
    const T *x = static_cast<const T*>(span.x), *dy = static_cast<const T*>(span.dy);
    T* out = static_cast<T*>(span.out);
    const Vec a = splat(span.a), b = splat(span.b);
    const bool streams = span.streams;
    if (T* value = static_cast<T*>(span.value))
      each_vector(span, [=](int64_t i, int n) {
        fetch_if_wide(x + i, dy + i);
        // The compiler finds what the two formulas share.
        const Vec input = load(x + i, n), y = kValue(input, a, b);
        store(out + i, kGradient(load(dy + i, n), input, y, a, b), n, streams);
        store(value + i, y, n, streams);
      });
    else if (dy)
      each_vector(span, [=](int64_t i, int n) {
        fetch_if_wide(x + i, dy + i);
        const Vec saved = load(x + i, n);
        store(out + i, kGradient(load(dy + i, n), saved, saved, a, b), n, streams);
      });
    else
      each_vector(span, [=](int64_t i, int n) {
        fetch_if_wide(x + i);
        store(out + i, kValue(load(x + i, n), a, b), n, streams);
      });
  });
  finish_stores(span.streams);
}

template <class Loop>
struct Row {
  const char* name;
  Loop loop;
};

// A gradient that reads the output calls it y.
#define MAY_READ [[maybe_unused]] Vec
#define UNARY(name, value, gradient)                                                   \
  {name, unary_span<([](Vec x, MAY_READ a, MAY_READ b) { return (value); }),           \
                    ([](MAY_READ dy, MAY_READ x, MAY_READ y, MAY_READ a, MAY_READ b) { \
                      return (gradient);                                               \
                    })>}

const Row<ElementwiseLoops::Unary> kUnary[] = {
    UNARY("clip", clip(x, a, b), (y <= gate_bound(a)) | (y >= gate_bound(b)) ? Vec{} : dy),
    UNARY("affine", (a * x + b), (a * dy)),
    UNARY("leakyrelu", x > 0 ? x : a * x, x > 0 ? dy : a * dy),
    UNARY("elu", x > 0 ? x : a * expm1(at_most(x, Vec{})),
          x > 0 ? dy : dy * a * exp<false>(at_most(x, Vec{}))),
    UNARY("sigmoid", sigmoid(x), (dy * y * (1 - y))),
    UNARY("logsigmoid", -softplus(-x), (dy * sigmoid(-x))),
    UNARY("tanh", tanh(x), (dy * (1 - y * y))),
    UNARY("softplus", softplus(x), (dy * sigmoid(x))),
    UNARY("swish", swish(x), (dy * swish_slope(x))),
    UNARY("hardswish", ((x < -3 ? Vec{} : x) * clip(x * (1 / 6.f) + 0.5f, Vec{}, splat(1))),
          x <= -3  ? Vec{}
          : x >= 3 ? dy
                   : dy * (x * (1 / 3.f) + 0.5f)),
    UNARY("mish", mish(x), (dy * mish_slope(x))),
    UNARY("gelu", gelu(x), (dy * gelu_slope(x))),
    UNARY("erf", erf(x), (dy * 1.12837917f * exp<false>(-x * x))),
    UNARY("exp", exp(x), (dy * y)),
    UNARY("log", log(x), dy / x),
    UNARY("sqrt", sqrt(x), dy / (2 * y)),
    UNARY("root", sqrt(x), y == 0 ? Vec{} : dy / (2 * y)),
    UNARY("half", nearest_float16(x), dy),
    UNARY("quantize", clip(nearest_even(x / a) + b, Vec{}, splat(255)), Vec{}),
    UNARY("quantize_signed", clip(nearest_even(x / a) + b, splat(-128), splat(127)), Vec{}),
    UNARY("dequantize", (a * (x - b)), Vec{}),
    UNARY("square", square(x), (2 * x * dy)),
    UNARY("power", fixed_power(x, a), (dy * a * fixed_power(x, a - 1))),
    UNARY("reciprocal", 1 / x, (-dy * y * y)),
    UNARY("abs", abs(x), (dy * sign(x))),
    UNARY("sign", sign(x), (0 * dy)),
    UNARY("softsign", abs(x) == kInf ? sign(x) : x / (1 + abs(x)), dy / square(1 + abs(x))),
    UNARY("selu", (b * (x > 0 ? x : a * expm1(at_most(x, Vec{})))),
          (b * (x > 0 ? dy : dy * a * exp<false>(at_most(x, Vec{}))))),
    UNARY("hardsigmoid", clip((a * x + b), Vec{}, splat(1)),
          keep((a * dy), inside((a * x + b), Vec{}, splat(1)))),
    UNARY("ceil", -floor(-x), Vec{}),
    UNARY("floor", floor(x), Vec{}),
    UNARY("round", nearest(x), Vec{}),
    UNARY("rounde", nearest_even(x), Vec{}),
    UNARY("sin", sin(x), (dy * cos(x))),
    UNARY("cos", cos(x), (-dy * sin(x))),
    UNARY("tan", sin(x) / cos(x), dy / square(cos(x))),
    UNARY("asin", asin(x), dy / sqrt((1 - x) * (1 + x))),
    UNARY("acos", acos(x), -dy / sqrt((1 - x) * (1 + x))),
    UNARY("atan", atan(x), dy / (1 + square(x))),
    UNARY("sinh", sinh(x), (dy * cosh(x))),
    UNARY("cosh", cosh(x), (dy * sinh(x))),
    UNARY("asinh", asinh(x), dy / (abs(x) > 1e9f ? abs(x) : sqrt(1 + square(x)))),
    UNARY("acosh", acosh(x), dy / (sqrt(x - 1) * sqrt(x + 1))),
    UNARY("atanh", atanh(x), dy / ((1 - x) * (1 + x))),
};

// Calls body(read), where read(row, offset, lanes) gives the operand's vector there.
template <class Body>
KANCIL_INLINE void with_reader(const Operand& operand, Body body) {
  with_type(operand.half, [&]<class T>(T) {
    body([data = static_cast<const T*>(operand.data), step = operand.row_step,
          per_element = operand.per_element](int64_t row, int64_t i, int n) {
      return per_element ? load(data + row * step + i, n) : splat(load(data + row * step, 1)[0]);
    });
  });
}

template <auto kValue>
[[gnu::flatten]] void binary_rows(const BinaryRows& rows) {
  with_reader(rows.left, [&](auto left) {
    with_reader(rows.right, [&](auto right) {
      with_type(rows.half, [&]<class T>(T) {
        const int64_t height = rows.rows, count = rows.count;
        T* out = static_cast<T*>(rows.out);
        int64_t row = 0;
        // A row is often one block of channels.
        for (; count == W && row < height; ++row, out += W)
          store(out, kValue(left(row, 0, W), right(row, 0, W)));
        for (; row < height; ++row, out += count)
          each_vector(count, [=](int64_t i, int n) {
            store(out + i, kValue(left(row, i, n), right(row, i, n)), n);
          });
      });
    });
  });
}

// No two large terms cancel, and an infinite logit costs nothing if the target agrees with it.
KANCIL_INLINE Vec logit_cross_entropy(Vec x, Vec target) {
  const Vec slope = x > 0 ? 1 - target : -target;
  return (slope == 0 ? Vec{} : x * slope) + softplus_tail(x);
}

KANCIL_INLINE Vec truth(Ints test) { return test ? splat(1) : Vec{}; }

#define BINARY(name, value) {name, binary_rows<([](Vec a, MAY_READ b) { return (value); })>}

const Row<ElementwiseLoops::Binary> kBinary[] = {
    BINARY("left", a),
    BINARY("add", a + b),
    BINARY("sub", a - b),
    BINARY("mul", (a * b)),
    BINARY("div", a / b),
    BINARY("pow", power(a, b)),
    BINARY("floor_div", floor_quotient(a, b)),
    BINARY("fmod", truncated_remainder(a, b)),
    BINARY("mod", floored_remainder(a, b)),
    BINARY("max", (a >= b) | (a != a) ? a : b),
    BINARY("min", (a <= b) | (a != a) ? a : b),
    BINARY("prelu", a > 0 ? a : a * b),
    BINARY("prelu_slope", a > 0 ? splat(1) : b),
    BINARY("less", truth(a < b)),
    BINARY("less_equal", truth(a <= b)),
    BINARY("equal", truth(a == b)),
    BINARY("not_equal", truth(a != b)),
    BINARY("mul_or_zero", b == 0 ? Vec{} : a * b),
    BINARY("sign_times", (sign(a) * b)),
    BINARY("bce", logit_cross_entropy(a, b)),
    BINARY("bce_slope", sigmoid(a) - b),
};

template <auto& kRows>
auto find(const char* name) -> decltype(kRows[0].loop) {
  for (const auto& row : kRows)
    if (__builtin_strcmp(row.name, name) == 0) return row.loop;
  return nullptr;
}

// Four running sums hide the latency of addition.
template <class Term>
KANCIL_INLINE Vec add_terms(int64_t count, Term term) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4)
    for (int k = 0; k < 4; ++k) sums[k] += term(i + k);
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

[[gnu::flatten]] void sum(const SumRows& s) {
  with_type(s.half, [&]<class T>(T) {
    with_count<3>(static_cast<int>(s.term) + 1, [&](auto kind) {
      const auto term = [x = static_cast<const T*>(s.x)](int64_t i, int n) {
        const Vec v = load(x + i, n);
        constexpr Term kTerm = Term(decltype(kind)::value - 1);
        return kTerm == Term::square ? v * v : kTerm == Term::abs ? abs(v) : v;
      };
      if (s.step == 1) {
        const Vec body = add_terms(s.rows / W, [&](int64_t i) { return term(i * W, W); });
        *s.out = s.scale * total(body + term(s.rows / W * W, s.rows % W));
        return;
      }
      each_vector(s.count, [&](int64_t i, int n) {
        const Vec sums = add_terms(s.rows, [&](int64_t row) { return term(row * s.step + i, n); });
        store(s.out + i, s.scale * sums, n);
      });
    });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(ElementwiseLoops, find<kUnary>, find<kBinary>, sum)

}  // namespace kancil::simd
