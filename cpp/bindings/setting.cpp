// A `with` block that Ctrl-C cannot cut short. Python runs signal handlers as a Python function
// starts, so an `__exit__` written in Python may never get to restore anything.
#include "bindings/bindings.h"

namespace kancil {
namespace {

struct Setting {
  py::object holder;
  py::str name;
  py::object value, given, end;
  std::vector<py::object> outer = {};

  py::object enter() {
    outer.push_back(holder.attr(name));
    holder.attr(name) = value;
    return given;
  }

  // If `end` raises, it is called once more, as after a block that failed.
  void exit(py::handle failure, py::handle, py::handle) {
    if (outer.empty()) fail<std::runtime_error>("this block was never entered");
    std::exception_ptr error;
    for (int attempt = 0; attempt < 2 && !end.is_none(); ++attempt) {
      try {
        end(attempt > 0 || !failure.is_none());
        break;
      } catch (const py::error_already_set&) {
        error = std::current_exception();
      }
    }
    holder.attr(name) = outer.back();
    outer.pop_back();
    if (error) std::rethrow_exception(error);
  }
};

}  // namespace

void bind_setting(py::module_& module) {
  py::class_<Setting>(module, "Setting")
      .def(py::init<py::object, py::str, py::object, py::object, py::object>())
      .def("__enter__", &Setting::enter)
      .def("__exit__", &Setting::exit);
}

}  // namespace kancil
