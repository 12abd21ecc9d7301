#include "kernels/evaluator.h"

namespace kancil {

Evaluator::Evaluator(const Expression& expression, const std::vector<Layout>& inputs,
                     const Shape& shape, std::optional<Type> forced)
    : types(1 + expression.extras, Type::f32), inputs_(inputs.size()), last_read_(inputs.size()) {
  const auto& loops = simd::loops<simd::ElementwiseLoops>();
  copy_ = loops.binary("left");
  struct Value {
    int place, widened;  // in the frame
    bool full, half;
  };
  std::vector<Value> values;
  for (const Layout& input : inputs) {
    const int place = values.size();
    if (place > 0 && input.shape() == shape && !input.gaps()) streams_.push_back(place);
    const bool ready = !input.half() && !input.gaps();  // for a loop over one run of floats
    values.push_back({place, ready ? place : -1, input.shape() == shape, input.half()});
  }
  const auto copy = [&](int place, int output, bool half) {
    return add({nullptr, nullptr, 0, 0, place, -1, output, half});
  };
  const auto widened = [&](Value& x) {
    return x.widened = x.widened < 0 ? copy(x.place, -1, false) : x.widened;
  };
  for (const Expression::Term& term : expression.terms) {
    Value &left = values.at(term.left), &right = values.at(term.right < 0 ? term.left : term.right);
    const bool rounds =
        (left.full || right.full) && (left.half || !left.full) && (right.half || !right.full);
    const bool half = forced ? forced == Type::bf16 : rounds && term.function != "sum";
    const int direct = half ? -1 : term.output;
    int place = -1;
    if (term.function == "sum") {
      sums.push_back({widened(left), size_t(term.output), term.a});
    } else if (term.function == "left" && term.left == Expression::kMade && term.output >= 0) {
      place = copy(left.place, term.output, half);
    } else {
      Step step{nullptr, nullptr, term.a, term.b, left.place, right.place, direct};
      if (term.gradient || term.right < 0) {
        step.unary = loops.unary(term.function.c_str());
        step.left = widened(left), step.right = term.gradient ? widened(right) : -1;
      } else {
        step.binary = loops.binary(term.function.c_str());
      }
      if (!step.unary && !step.binary) fail("expression: no function is called ", term.function);
      if (step.unary && (term.function != "affine" || !steps_.size())) fetching_ = steps_.size();
      place = add(step);
      if (term.shares >= 0) share(values.at(term.shares).place);
      if (direct != term.output) copy(place, term.output, true);
    }
    if (half && term.output >= 0) types.at(term.output) = Type::bf16;
    const bool narrowed = place >= 0 && steps_[place - inputs_].half;
    values.push_back({place, narrowed ? -1 : place, true, rounds});
  }
  for (const Sum& sum : sums) last_read_[sum.value] = steps_.size() + 1;
  place_temporaries();
}

int Evaluator::add(const Step& step) {
  if (steps_.size() == kMostSteps) fail("expression: over ", kMostSteps, " steps");
  for (int argument : {step.left, step.right})
    if (argument >= 0) last_read_[argument] = std::max(last_read_[argument], steps_.size());
  last_read_.push_back(steps_.size());
  steps_.push_back(step);
  return last_read_.size() - 1;
}

void Evaluator::share(int value) {
  const size_t index = value - inputs_, last = steps_.size() - 1;
  if (last_read_[value] != index) return;  // it is narrowed at once
  steps_[last].shares = value, steps_[index].done_by = last;
  last_read_[value] = last + 1;
}

void Evaluator::place_temporaries() {
  std::vector<size_t> busy_until;
  for (size_t i = 0; i < steps_.size(); ++i) {
    if (steps_[i].output >= 0) continue;
    const auto spent = std::ranges::find_if(busy_until, [i](size_t last) { return last <= i; });
    steps_[i].temporary = spent - busy_until.begin();
    (spent == busy_until.end() ? busy_until.emplace_back() : *spent) = last_read_[inputs_ + i];
  }
  if (busy_until.size() > kMostTemporaries) fail("expression: too many values at once");
  tile = busy_until.size() <= 3 ? kTile : busy_until.size() <= 8 ? kTile / 2 : kTile / 4;
  for (Step& step : steps_) step.temporary *= tile + 16;
}

void Evaluator::aim(simd::UnarySpan& span, const Frame& frame) const {
  size_t count = 0;
  for (const void* wanted : frame.wanted)
    if (wanted) span.ahead[count++] = wanted;
  for (const size_t i : streams_)
    if (count < 3)
      span.ahead[count++] =
          advance(frame.values[i].data, frame.step ? frame.step : span.count, frame.values[i].half);
  std::fill(span.ahead + count, span.ahead + 3, span.ahead[0]);
}

void Evaluator::evaluate(const Broadcast::Tile& tile, void* const* outputs, Frame& frame) const {
  simd::Operand* made = std::copy_n(tile.operands.begin(), inputs_, frame.values);
  const int64_t size = tile.rows * tile.count;
  // Without a broadcast, the rows are one.
  const auto dense = [&](const simd::Operand& x) {
    return x.row_step == (x.per_element ? tile.count : 0);
  };
  for (const Step& step : steps_) {
    void* out = step.output < 0 ? frame.temporaries + step.temporary
                                : advance(outputs[step.output], tile.at, step.half);
    const simd::Operand &left = frame.values[step.left],
                        &right = frame.values[step.right < 0 ? step.left : step.right];
    const auto binary = step.binary ? step.binary : copy_;
    if (step.unary && !step.done_by) {
      simd::UnarySpan span{
          left.data, step.right < 0 ? nullptr : right.data, out, size, step.a, step.b, false,
          false};
      if (step.shares >= 0) span.value = const_cast<void*>(frame.values[step.shares].data);
      if (&step == &steps_[fetching_]) aim(span, frame);
      step.unary(span);
    } else if (!step.unary && (step.binary || left.data != out))
      dense(left) && dense(right) ? binary({left, right, out, 1, size, step.half})
                                  : binary({left, right, out, tile.rows, tile.count, step.half});
    *made++ = {out, tile.count, true, step.half};
  }
}

bool Evaluator::may_overwrite(size_t output, size_t input) const {
  const auto stored = std::ranges::find(steps_, static_cast<int>(output), &Step::output);
  return stored != steps_.end() &&
         last_read_[input] <= std::max<size_t>(stored - steps_.begin(), stored->done_by);
}

}  // namespace kancil
