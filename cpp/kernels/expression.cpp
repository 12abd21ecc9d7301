#include "kernels/expression.h"

#include <bit>
#include <sstream>

namespace kancil {
namespace {

std::vector<Layout> widened(std::vector<Layout> layouts) {
  for (Layout& layout : layouts) layout = layout.with(Type::f32);
  return layouts;
}

std::vector<Layout> operands_of(const Problem& p, size_t first, size_t last, const Layout& own) {
  std::vector<Layout> operands(p.inputs.begin() + first, p.inputs.begin() + last);
  operands.push_back(own);
  return widened(operands);
}

Kernel expression(const Problem& p) {
  const std::vector<Layout> operands = widened(p.inputs);
  const Layout layout = Broadcast::followed(operands, p.op.outputs[0]);
  const bool flat = Broadcast::is_flat(operands, p.result());
  const Layout result = flat && !layout.padded() ? layout : unpacked(layout);
  const Broadcast broadcast(operands, result);
  const Expression program(p.op.text("expression"), operands.size());
  const size_t outputs = p.op.outputs.size();
  Kernel kernel{"kancil:expression", broadcast.layouts, {outputs, result}};
  for (size_t output = 0; output < outputs; ++output)
    for (size_t i = 0; i < operands.size(); ++i)
      if (kernel.inputs[i] == result && program.may_overwrite(output, i))
        kernel.may_overwrite.emplace_back(output, i);
  kernel.run = [=](const Call& call) {
    broadcast.all(call.inputs, Expression::kTile,
                  [&](const Broadcast::Tile& tile) { program.evaluate(tile, call.outputs); });
    for (size_t i = 0; i < outputs; ++i) result.clear_padding(call.out(i));
  };
  return kernel;
}

const Family kExpression("expression", Family::kAll, expression);

}  // namespace

Expression::Expression(const std::string& text, size_t operands)
    : operands_(operands), last_read_(operands) {
  const auto& loops = simd::loops<simd::ElementwiseLoops>();
  std::istringstream lines(text);
  lines.imbue(std::locale::classic());
  std::string name;
  uint32_t a, b;
  for (int left, right, output; lines >> name >> a >> b >> left >> right >> output;) {
    const bool gradient = name.ends_with('\''), unary = gradient || right < 0;
    name.resize(name.size() - gradient);
    const Term term{unary ? loops.unary(name.c_str()) : nullptr,
                    unary ? nullptr : loops.binary(name.c_str()),
                    std::bit_cast<float>(a),
                    std::bit_cast<float>(b),
                    left,
                    right,
                    output,
                    0};
    if (!term.unary && !term.binary) fail("expression: no function is called ", name);
    for (int argument : {left, right})
      if (argument >= 0) last_read_.at(argument) = terms_.size();
    last_read_.push_back(terms_.size());
    terms_.push_back(term);
  }
  if (terms_.empty() || terms_.size() > kMostTerms) fail("expression: ", terms_.size(), " terms");
  std::vector<size_t> busy_until;
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (terms_[i].output >= 0) continue;
    const auto spent = std::ranges::find_if(busy_until, [i](size_t last) { return last <= i; });
    terms_[i].temporary = spent - busy_until.begin();
    (spent == busy_until.end() ? busy_until.emplace_back() : *spent) = last_read_[operands + i];
  }
  if (busy_until.size() > kMostTemporaries) fail("expression: too many values at once");
}

void Expression::evaluate(const Broadcast::Tile& tile, void* const* outputs) const {
  alignas(64) float temporaries[kMostTemporaries][kTile + 16];
  simd::Operand values[Broadcast::kMostOperands + kMostTerms];
  simd::Operand* made = std::copy_n(tile.operands.begin(), operands_, values);
  const int64_t size = tile.rows * tile.count;
  // Without a broadcast, the rows are one.
  const auto dense = [&](const simd::Operand& x) {
    return x.row_step == (x.per_element ? tile.count : 0);
  };
  for (const Term& term : terms_) {
    float* out = term.output < 0 ? temporaries[term.temporary]
                                 : static_cast<float*>(outputs[term.output]) + tile.at;
    const simd::Operand &left = values[term.left], &right = values[std::max(term.right, 0)];
    if (term.unary)
      term.unary({left.data, term.right < 0 ? nullptr : right.data, out, size, term.a, term.b,
                  false, false});
    else if (dense(left) && dense(right))
      term.binary({left, right, out, 1, size, false});
    else
      term.binary({left, right, out, tile.rows, tile.count, false});
    *made++ = {out, tile.count, true, false};
  }
}

bool Expression::may_overwrite(size_t output, size_t operand) const {
  const auto stored = std::ranges::find(terms_, static_cast<int>(output), &Term::output);
  return last_read_[operand] <= static_cast<size_t>(stored - terms_.begin());
}

Fused::Fused(const Problem& p, const char* attribute, size_t first, size_t last,
             const Layout& layout, Kernel& kernel)
    : first_(first),
      count_(last - first),
      broadcast_(operands_of(p, first, last, layout), layout),
      expression_(p.op.text(attribute), count_ + 1) {
  std::copy_n(broadcast_.layouts.begin(), count_, kernel.inputs.begin() + first);
}

void Fused::apply(const Call& call, const float* made, int64_t at, int64_t count,
                  void* output) const {
  void* data[Broadcast::kMostOperands];
  *std::copy_n(call.inputs + first_, count_, data) = output;
  broadcast_.each(data, at, at + count, count, [&](Broadcast::Tile tile) {
    tile.operands[count_].data = made + (tile.at - at);
    expression_.evaluate(tile, &output);
  });
}

}  // namespace kancil
