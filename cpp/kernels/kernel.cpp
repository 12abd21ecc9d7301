#include "kernels/kernel.h"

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

}  // namespace

Request::Request(std::string name, std::map<std::string, Attribute> attributes,
                 std::vector<Layout> outputs)
    : name(std::move(name)), outputs(std::move(outputs)), attributes_(std::move(attributes)) {
  key_ = this->name + '\0';
  for (const auto& [attribute, value] : attributes_)
    std::visit(
        [&](const auto& items) {
          key_ += std::to_string(items.size()) + ':';
          key_.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof items[0]);
        },
        value);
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

Family::Family(const char* name, size_t leaders, Kernel (*make)(const Problem&), unsigned takes)
    : leaders(leaders), make(make), takes(takes) {
  families().emplace(name, *this);
}

bool takes_strides(const Request& op) { return families().at(op.name).takes & Family::kStrides; }

KernelPtr prepare(Device& device, const Request& op, const std::vector<Layout>& inputs) {
  const Family& family = families().at(op.name);
  std::string key = op.key();
  for (size_t i = 0; i < inputs.size(); ++i)
    key += i < family.leaders ? inputs[i].key() : inputs[i].logical_key();
  return device.cache.get(key, [&] {
    Problem problem{device, op, inputs};
    for (size_t i = 0; i < inputs.size(); ++i) {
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
    return family.make(problem);
  });
}

Layout unpacked(const Layout& layout) {
  return layout.format() ? layout : Layout(layout.shape(), layout.type());
}

void copy_bytes(void* to, const void* from, size_t bytes) {
  if (to == from) return;
  parallel_spans(bytes / 2, [&](int64_t at, int64_t count) {
    std::memcpy(advance(to, at, true), advance(from, at, true), 2 * count);
  });
}

void zero_bytes(void* to, size_t bytes) {
  parallel_spans(bytes / 2, [&](int64_t at, int64_t count) {
    std::memset(advance(to, at, true), 0, 2 * count);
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
