#include "kernels/broadcast.h"

namespace kancil {
namespace {

// An operand's layout and steps along the result's physical axes.
std::pair<Layout, Shape> aligned(const Layout& operand, const Shape& result, Format format) {
  Shape shape = operand.shape(), extents;
  shape.insert(shape.begin(), result.size() - shape.size(), 1);
  const bool blocked = format != Format::plain && shape[1] == result[1];
  const std::vector<Axis> axes = physical_axes(result, format);
  for (const Axis& axis : axes)
    extents.push_back(shape[axis.logical] == result[axis.logical] ? axis.extent : 1);
  Shape steps = row_major_strides(extents);
  for (size_t i = 0; i < axes.size(); ++i) steps[i] *= extents[i] > 1;
  const Layout layout(shape, operand.type(), blocked ? format : Format::plain);
  return {Layout(operand.shape(), layout.desc()), steps};
}

// Whether it is part of a larger tensor, and has long rows where the result has them.
bool is_spaced(const Layout& operand, const Layout& result) {
  if (!operand.gaps() || operand.shape() != result.shape() || !operand.strides()) return false;
  if (!result.plain() && !result.is(Format::channels_last)) return false;
  const Axis row = physical_axes(result.shape(), *result.format()).back();
  return row.extent >= 16 && operand.strides()->at(row.logical) == 1;
}

}  // namespace

bool Broadcast::is_flat(const std::vector<Layout>& operands, const Shape& result) {
  return std::ranges::all_of(
      operands, [&](const Layout& x) { return x.shape() == result || x.count() == 1; });
}

Layout Broadcast::followed(const std::vector<Layout>& operands, const Layout& plain) {
  std::optional<Layout> chosen;
  bool half = true;
  for (const Layout& operand : operands) {
    if (operand.shape() != plain.shape()) continue;
    half &= operand.half();
    if (!chosen || chosen->plain()) chosen = operand;
  }
  if (!chosen) return plain;
  return half || !chosen->half() ? *chosen : chosen->with(Type::f32);
}

Broadcast::Broadcast(const std::vector<Layout>& operands, const Layout& result)
    : stored_(result.stored()) {
  if (operands.size() > kMostOperands) fail("an expression has ", operands.size(), " operands");
  const Shape& shape = result.shape();
  const auto spaced = [&](const Layout& x) { return is_spaced(x, result); };
  const bool flat = is_flat(operands, shape) && std::ranges::none_of(operands, spaced);
  const std::vector<Axis> axes =
      flat ? std::vector<Axis>{{0, stored_}} : physical_axes(shape, *result.format());
  std::vector<Odometer<kMostOperands>::Steps> steps(axes.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const Layout& x = operands[i];
    if (spaced(x)) {
      layouts.push_back(x);
      const Shape strides = *x.strides();
      for (size_t axis = 0; axis < axes.size(); ++axis)
        steps[axis][i] = strides[axes[axis].logical];
    } else if (!flat) {
      const auto [layout, own] = aligned(x, shape, *result.format());
      layouts.push_back(layout);
      for (size_t axis = 0; axis < axes.size(); ++axis) steps[axis][i] = own[axis];
    } else if (x.shape() == shape) {
      layouts.push_back(result.format() ? result.with(x.type()) : result);
      steps[0][i] = 1;
    } else {
      layouts.emplace_back(x.shape(), x.type());
    }
    half_[i] = layouts[i].half();
  }
  for (size_t axis = 0; axis < axes.size(); ++axis) planes.push(axes[axis].extent, steps[axis]);
  columns = planes.pop();
  rows = planes.pop();
}

}  // namespace kancil
