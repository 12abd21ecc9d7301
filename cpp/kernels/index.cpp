// Reading and writing along an axis at the places that a tensor names, and finding extremes.
#include <iomanip>

#include "kernels/kernel.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

// Pairs each element of a dense tensor with the element of input 0 that input 1 names for it.
class Pairing {
 public:
  Pairing(const Problem& p, Kernel& kernel)
      : name_(p.op.name),
        axis_(p.op.number("axis")),
        extent_(p.shape(0)[axis_]),
        stride_(product(p.shape(0), axis_ + 1)),
        indices_(p.inputs[1]),
        scratch_(kernel.reserve<int64_t>(indices_.count())) {
    kernel.fallible = true;
    if (p.op.flag("elements")) {
      const Shape &shape = p.shape(1), dense = row_major_strides(shape);
      const Shape spread = row_major_strides(p.shape(0));
      along_ = {shape[axis_], {dense[axis_], dense[axis_], 0}};
      for (size_t i = 0; i < shape.size(); ++i)
        if (i != axis_) others_.push(shape[i], {dense[i], dense[i], spread[i]});
    } else {
      along_ = {indices_.count(), {stride_, 1, 0}};
      others_.push(product(p.shape(0), 0, axis_), {along_.extent * stride_, 0, extent_ * stride_});
      others_.push(stride_, {1, 0, 1});
    }
    row_ = others_.pop();
  }

  // Calls body(dense, named). Pairs that name one element come in order, on one thread.
  template <class Body>
  void each(const Call& call, Body body) const {
    const int64_t* places = checked_places(call);
    constexpr int64_t kWidth = 256;
    const int64_t across = ceil_div(row_.extent, kWidth);
    const int64_t work = along_.extent * std::min(kWidth, row_.extent);
    parallel_for(others_.count() * across, work, [&, row = row_](int64_t task, int) {
      const auto [dense, index, spread] = others_.at(task / across);
      const int64_t begin = task % across * kWidth, end = std::min(begin + kWidth, row.extent);
      for (int64_t j = 0; j < along_.extent; ++j)
        for (int64_t i = begin; i < end; ++i)
          body(dense + j * along_.steps[0] + i * row.steps[0],
               spread + i * row.steps[2] + places[index + j * along_.steps[1] + i * row.steps[1]]);
    });
  }

 private:
  const int64_t* checked_places(const Call& call) const {
    int64_t* places = call.temporary<int64_t>(scratch_);
    const bool integer = indices_.type() == Type::s32;
    for (int64_t i = 0, count = indices_.count(); i < count; ++i) {
      const double index = integer ? call.in<int32_t>(1)[i] : double{call.in(1)[i]};
      if (!(index >= -extent_ && index < extent_) || index != static_cast<int64_t>(index))
        fail(name_, ": indices must be whole numbers within axis ", axis_, " of length ", extent_,
             ", but one is ", std::setprecision(10), index);
      places[i] = static_cast<int64_t>(index < 0 ? index + extent_ : index) * stride_;
    }
    return places;
  }

  std::string name_;
  size_t axis_;
  int64_t extent_, stride_;
  Layout indices_;
  size_t scratch_;
  // The steps are those of the dense tensor, the indices and input 0.
  Odometer<3> others_;
  Odometer<3>::Wheel along_, row_;
};

Kernel gather(const Problem& p) {
  Kernel kernel{"kancil:gather", p.inputs, p.op.outputs};
  kernel.run = [pairs = Pairing(p, kernel)](const Call& call) {
    pairs.each(call, [x = call.in<int32_t>(0), y = call.out<int32_t>(0)](
                         int64_t dense, int64_t named) { y[dense] = x[named]; });
  };
  return kernel;
}

template <class T>
Kernel scatter_of(const Problem& p) {
  Kernel kernel{"kancil:scatter", p.inputs, p.op.outputs};
  kernel.run = [pairs = Pairing(p, kernel), adds = p.op.flag("adds"),
                bytes = p.inputs[0].bytes()](const Call& call) {
    copy_bytes(call.out(0), call.in(0), bytes);
    pairs.each(call,
               [=, updates = call.in<T>(2), y = call.out<T>(0)](int64_t dense, int64_t named) {
                 y[named] = adds ? y[named] + updates[dense] : updates[dense];
               });
  };
  return kernel;
}

Kernel scatter(const Problem& p) {
  return p.inputs[0].type() == Type::s32 ? scatter_of<uint32_t>(p) : scatter_of<float>(p);
}

// The first NaN along the axis, or else the first extreme.
template <class T>
Kernel arg_extreme_of(const Problem& p) {
  const size_t axis = p.op.number("axis");
  const int64_t extent = p.shape(0)[axis], inner = product(p.shape(0), axis + 1);
  const int64_t lines = product(p.result());
  return {"kancil:arg_extreme", p.inputs, p.op.outputs,
          [=, largest = p.op.flag("largest")](const Call& call) {
            parallel_for(lines, extent, [&](int64_t line, int) {
              const T* x = call.in<T>(0) + line / inner * extent * inner + line % inner;
              int64_t at = 0;
              T best = *x;
              for (int64_t i = 1; i < extent && best == best; ++i)
                if (const T value = x[i * inner]; !(largest ? value <= best : value >= best))
                  best = value, at = i;
              call.out<int32_t>(0)[line] = at;
            });
          }};
}

Kernel arg_extreme(const Problem& p) {
  return p.inputs[0].type() == Type::s32 ? arg_extreme_of<int32_t>(p) : arg_extreme_of<float>(p);
}

// Class indices as int32, with -1 for those to ignore.
Kernel labels(const Problem& p) {
  Kernel kernel{"kancil:labels", p.inputs, p.op.outputs};
  kernel.fallible = true;
  kernel.run = [x = p.inputs[0], name = p.op.text("loss"), classes = p.op.number("classes"),
                ignored = p.op.numbers("ignore_index")](const Call& call) {
    for (int64_t i = 0, count = x.count(); i < count; ++i) {
      const double label = x.type() == Type::s32 ? call.in<int32_t>(0)[i] : double{call.in(0)[i]};
      const bool counts = ignored.empty() || label != ignored[0];
      if (counts && (!(label >= 0 && label < classes) || label != static_cast<int32_t>(label)))
        fail(name, ": labels must be whole numbers from 0 to ", classes - 1, ", but one is ",
             std::setprecision(10), label);
      call.out<int32_t>(0)[i] = counts ? static_cast<int32_t>(label) : -1;
    }
  };
  return kernel;
}

const Family kLabels("labels", 0, labels);
const Family kGather("gather", 0, gather, Family::kEmpty),
    kScatter("scatter", 0, scatter, Family::kEmpty);
const Family kArgExtreme("arg_extreme", 0, arg_extreme);

}  // namespace
}  // namespace kancil
