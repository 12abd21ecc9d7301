#include "kernels/kernel.h"

#include <array>
#include <cstring>

#include "simd/elementwise.h"

namespace kancil {
namespace {

std::map<std::string, Family>& families() {
  static std::map<std::string, Family> all;
  return all;
}

Kernel zeros(const Problem& p) {
  std::vector<Layout> outputs;
  for (const Layout& wish : p.op.outputs) outputs.push_back(wish.compact());
  return {"kancil:zeros", p.inputs, outputs, [outputs](const Call& call) {
            for (size_t i = 0; i < outputs.size(); ++i) zero_bytes(call.out(i), outputs[i].bytes());
          }};
}

template <class Items>
void append(std::string& key, const Items& items) {
  key += std::to_string(items.size()) + ':';
  key.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof items[0]);
}

void append(std::string& key, const Expression& expression) {
  append(key, std::array{expression.operands, expression.extras, expression.terms.size()});
  for (const Expression::Term& t : expression.terms) {
    append(key, t.function);
    append(key, std::array{t.a, t.b});
    append(key, std::array<int, 5>{t.gradient, t.left, t.right, t.output, t.shares});
  }
}

// Takes the expression's tensors off the ends of the lists.
std::optional<Fusion> detach(const Expression* expression, std::vector<Layout>& inputs,
                             std::vector<Layout>& outputs) {
  if (!expression) return std::nullopt;
  Fusion fusion{
      *expression, {}, inputs.size() - expression->operands, outputs.size() - expression->extras};
  for (size_t i = fusion.first_input; i < inputs.size(); ++i)
    fusion.operands.push_back(inputs[i].compact());
  inputs.erase(inputs.begin() + fusion.first_input, inputs.end());
  outputs.erase(outputs.begin() + fusion.first_output, outputs.end());
  return fusion;
}

// An expression leaves anything in the padding channels.
void clear_padding_afterwards(Kernel& kernel, size_t first_extra) {
  if (kernel.epilogue != Kernel::Form::interpreted || !kernel.outputs[0].padded()) return;
  kernel.slices = 0;
  kernel.run = [run = kernel.run, outputs = kernel.outputs, first_extra](const Call& call) {
    run(call);
    for (size_t i = 0; i < outputs.size(); ++i)
      if (i == 0 || i >= first_extra) outputs[i].clear_padding(call.out(i));
  };
}

}  // namespace

Request::Request(std::string name, std::map<std::string, Attribute> attributes,
                 std::vector<Layout> outputs)
    : name(std::move(name)), outputs(std::move(outputs)), attributes_(std::move(attributes)) {
  key_ = this->name + '\0';
  for (const auto& [attribute, value] : attributes_)
    std::visit([&](const auto& items) { append(key_, items); }, value);
  for (const Layout& output : this->outputs) key_ += output.key();
}

const std::string& Request::text(const char* attribute) const {
  return std::get<std::string>(attributes_.at(attribute));
}

const std::vector<double>& Request::numbers(const char* attribute) const {
  return std::get<std::vector<double>>(attributes_.at(attribute));
}

Shape Request::integers(const char* attribute) const {
  const std::vector<double>& values = numbers(attribute);
  return {values.begin(), values.end()};
}

const Expression* Request::expression(const char* attribute) const {
  const auto found = attributes_.find(attribute);
  return found == attributes_.end() ? nullptr : &std::get<Expression>(found->second);
}

Family::Family(const char* name, size_t leaders, Kernel (*make)(const Problem&), unsigned takes)
    : leaders(leaders), make(make), takes(takes) {
  families().emplace(name, *this);
}

bool takes_strides(const Request& op) { return families().at(op.name).takes & Family::kStrides; }

KernelPtr prepare(Device& device, const Request& op, const std::vector<Layout>& inputs) {
  const Family& family = families().at(op.name);
  const Expression *prologue = op.expression("prologue"), *epilogue = op.expression("epilogue");
  const size_t own =
      inputs.size() - (prologue ? prologue->operands : 0) - (epilogue ? epilogue->operands : 0);
  std::string key = op.key();
  for (size_t i = 0; i < inputs.size(); ++i)
    key += i < family.leaders || i >= own ? inputs[i].key() : inputs[i].logical_key();
  return device.cache.get(key, [&] {
    std::vector<Layout> given = inputs, outputs = op.outputs;
    for (Layout& x : given)
      if (is_byte(x.type()) && !(family.takes & Family::kBytes)) x = x.with(Type::f32);
    const std::optional<Fusion> after = detach(epilogue, given, outputs);
    const std::optional<Fusion> before = detach(prologue, given, outputs);
    const Request alone = op.wishing(outputs);
    Problem problem{device, alone, given, before, after};
    for (size_t i = 0; i < own; ++i) {
      Layout& x = problem.inputs[i];
      if (i >= family.leaders)
        x = Layout(x.shape(), x.type() == Type::s32 ? Type::s32 : Type::f32);
      else if (!(family.takes & Family::kStrides))
        x = x.compact();
    }
    const auto empty = [](const Layout& layout) { return layout.count() == 0; };
    if (std::ranges::all_of(op.outputs, empty) ||
        (!(family.takes & Family::kEmpty) && std::ranges::any_of(inputs, empty)))
      return zeros(problem);
    Kernel kernel = family.make(problem);
    if (after) clear_padding_afterwards(kernel, after->first_output);
    return kernel;
  });
}

Layout unpacked(const Layout& layout) {
  return layout.format() ? layout : Layout(layout.shape(), layout.type());
}

void copy_bytes(void* to, const void* from, size_t bytes) {
  if (to == from) return;
  parallel_spans(ceil_div(bytes, 2), [&](int64_t at, int64_t count) {
    std::memcpy(advance(to, at, true), advance(from, at, true),
                std::min<size_t>(2 * count, bytes - 2 * at));
  });
}

void zero_bytes(void* to, size_t bytes) {
  parallel_spans(ceil_div(bytes, 2), [&](int64_t at, int64_t count) {
    std::memset(advance(to, at, true), 0, std::min<size_t>(2 * count, bytes - 2 * at));
  });
}

void sum_parts(float* to, const float* from, int64_t parts, int64_t count) {
  const auto sum = simd::loops<simd::ElementwiseLoops>().sum;
  parallel_for(ceil_div(count, 256), 256 * parts, [&](int64_t task, int) {
    const int64_t at = task * 256;
    sum({from + at, to + at, parts, count, std::min<int64_t>(256, count - at), 1, false});
  });
}

}  // namespace kancil
