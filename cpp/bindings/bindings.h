// The Python interface. It is generic: a new op needs nothing here.
//
// Python's Array objects change only while the GIL is held; kernels run without it, on copies.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/typing.h>

#include "runtime/eager.h"

namespace kancil {

namespace py = pybind11;

// Python holds kernels by pointer to non-const, but is given no way to change one.
inline std::shared_ptr<Kernel> exposed(KernelPtr kernel) {
  return std::const_pointer_cast<Kernel>(std::move(kernel));
}

// Calls body(session) without the GIL.
template <class Body>
auto compute(const Device& device, Body body) {
  py::gil_scoped_release unlocked;
  Session session(device);
  return body(session);
}

// A copy of the handle's values in `layout`. The handle takes it too, unless a write to it finished
// on another thread meanwhile, which the copy would undo.
inline Array arrange(Device& device, Array& handle, const Layout& layout) {
  const Array old = handle;
  Array copy = compute(device, [&](Session& s) { return convert(device, s, old, layout); });
  copy.writes = old.writes;
  if (handle.writes == old.writes) handle = copy;
  return copy;
}

// Ends a write, even one in place: a reader may have moved the handle while it ran.
inline void finish_write(Array& handle, const Array& written) {
  handle = {written.layout, written.buffer, handle.writes + 1};
}

void bind_arrays(py::module_& module);
void bind_execution(py::module_& module);
void bind_setting(py::module_& module);

}  // namespace kancil
