#include "kernels/epilogue.h"

namespace kancil {
namespace {

constexpr size_t kMostOutputs = 48;

std::vector<Layout> after(const Layout& made, std::vector<Layout> operands) {
  operands.insert(operands.begin(), made);
  return operands;
}

}  // namespace

std::optional<SimpleEpilogue> SimpleEpilogue::of(const Problem& p) {
  if (!p.epilogue || p.epilogue->expression.extras > 0) return std::nullopt;
  const auto& [expression, operands, first_input, first_output] = *p.epilogue;
  SimpleEpilogue simple;
  auto term = expression.terms.begin();
  int value = Expression::kMade;
  if (operands.size() == 1 && operands[0].shape() == p.result() && term->function == "add" &&
      term->left + term->right == 1) {
    simple = {first_input, !operands[0].half()};
    value = expression.value_of(0), ++term;
  }
  if (term != expression.terms.end() && term->left == value && term->right < 0)
    simple.function = term->function, simple.a = term->a, simple.b = term->b, ++term;
  return term == expression.terms.end() ? std::optional(simple) : std::nullopt;
}

bool SimpleEpilogue::take(Kernel& kernel) const {
  if (wide_addend && kernel.outputs[0].half()) return false;
  if (addend) kernel.inputs.push_back(kernel.outputs[0]);
  kernel.epilogue = Kernel::Form::compiled;
  return true;
}

Epilogue::Epilogue(const Fusion& fusion, const std::vector<Layout>& inputs,
                   std::optional<Type> forced)
    : first_input_(fusion.first_input),
      operands_(fusion.operands.size()),
      first_output_(fusion.first_output),
      extras_(forced ? 0 : fusion.expression.extras),
      broadcast_(inputs, inputs[0]),
      evaluator_(fusion.expression, inputs, inputs[0].shape(), forced) {
  if (extras_ >= kMostOutputs) fail("expression: ", extras_, " results");
}

void Epilogue::list_operands(Kernel& kernel) const {
  kernel.inputs.insert(kernel.inputs.end(), broadcast_.layouts.begin() + 1,
                       broadcast_.layouts.end());
}

std::optional<Epilogue> Epilogue::take(const Problem& p, Kernel& kernel) {
  const Layout result = kernel.outputs[0];
  if (!p.epilogue || !result.format()) return std::nullopt;
  const Epilogue epilogue(*p.epilogue, after(result, p.epilogue->operands), {});
  const Evaluator& evaluator = epilogue.evaluator_;
  if (evaluator.types[0] != result.type()) return std::nullopt;
  epilogue.list_operands(kernel);
  for (size_t k = 1; k <= epilogue.extras_; ++k) {
    kernel.outputs.push_back(result.with(evaluator.types[k]));
    for (size_t i = 0; i < epilogue.operands_; ++i)
      if (kernel.inputs[epilogue.first_input_ + i] == kernel.outputs.back() &&
          evaluator.may_overwrite(k, 1 + i))
        kernel.may_overwrite.emplace_back(kernel.outputs.size() - 1, epilogue.first_input_ + i);
  }
  kernel.epilogue = Kernel::Form::interpreted;
  return epilogue;
}

Epilogue Epilogue::take_prologue(const Problem& p, const Layout& layout, Kernel& kernel) {
  const Epilogue prologue(*p.prologue, after(layout.with(Type::f32), p.prologue->operands),
                          layout.type());
  prologue.list_operands(kernel);
  return prologue;
}

// Loops, since a call of memmove costs more than these few pointers.
inline void Epilogue::gather(const Call& call, void* first, void** data, void** outputs) const {
  data[0] = outputs[0] = first;
  for (size_t i = 0; i < std::max(operands_, extras_); ++i) {
    if (i < operands_) data[1 + i] = call.inputs[first_input_ + i];
    if (i < extras_) outputs[1 + i] = call.outputs[first_output_ + i];
  }
}

void Epilogue::operator()(const Call& call, int64_t at, int64_t count, int64_t rows,
                          int64_t pitch) const {
  void *data[Broadcast::kMostOperands], *outputs[kMostOutputs];
  gather(call, call.outputs[0], data, outputs);
  if (pitch == count) count *= std::exchange(rows, 1);
  Evaluator::Frame frame;
  frame.step = rows > 1 && count <= evaluator_.tile ? pitch : 0;
  for (; rows-- > 0; at += pitch)
    broadcast_.each(data, at, at + count, evaluator_.tile,
                    [&](const auto& tile) { evaluator_.evaluate(tile, outputs, frame); });
}

void Epilogue::from(const Call& call, const float* made, int64_t at, int64_t count, void* first,
                    Evaluator::Frame& frame) const {
  void *data[Broadcast::kMostOperands], *outputs[kMostOutputs];
  gather(call, first, data, outputs);
  broadcast_.each(data, at, at + count, count, [&](Broadcast::Tile& tile) {
    tile.operands[0].data = made + (tile.at - at), tile.operands[0].half = false;
    evaluator_.evaluate(tile, outputs, frame);
  });
}

}  // namespace kancil
