#include "core/window.h"

#include <algorithm>

namespace kancil {

Window Window::strided(const Shape& shape, const Shape& strides, int64_t offset) {
  Window window{{}, offset};
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    Run run{strides[i], product(shape, i + 1), shape[i]};
    if (!window.runs.empty() && window.runs.back().stride == run.stride * run.extent) {
      run.extent *= window.runs.back().extent;
      window.runs.pop_back();
    }
    window.runs.push_back(run);
  }
  return window;
}

Window Window::inverse() const {
  Window back = *this;
  for (Run& run : back.runs) std::swap(run.stride, run.step);
  return back;
}

// The layout's runs are the digits of the row-major index. Each of the window's runs is cut into
// pieces that move one digit, and no sum of the pieces may carry into the next.
std::optional<Window> Window::through(const Layout& layout) const {
  if (layout.plain()) return *this;
  if (layout.padded() || !ascends()) return std::nullopt;
  const std::vector<Run>& digits = layout.runs();
  Window result;
  Shape highest;
  for (const Run& digit : digits) {
    highest.push_back(offset / digit.step % digit.extent);
    result.offset += highest.back() * digit.stride;
  }
  for (Run rest : runs)
    while (rest.extent > 1) {
      const auto digit = std::ranges::find_if(digits, [&](const Run& d) {
        return rest.stride % d.step == 0 && rest.stride < d.step * d.extent;
      });
      if (digit == digits.end()) return std::nullopt;
      const int64_t jump = rest.stride / digit->step;
      const int64_t extent = std::min(rest.extent, ceil_div(digit->extent, jump));
      int64_t& reached = highest[digit - digits.begin()];
      reached += (extent - 1) * jump;
      if (rest.extent % extent || reached >= digit->extent) return std::nullopt;
      result.runs.push_back({jump * digit->stride, rest.step, extent});
      rest = {rest.stride * extent, rest.step * extent, rest.extent / extent};
    }
  return result;
}

bool Window::ascends() const {
  return std::ranges::all_of(runs, [](const Run& run) { return run.stride > 0; });
}

}  // namespace kancil
