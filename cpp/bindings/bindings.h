// The Python interface. It is generic: a new op needs nothing here.
//
// Python's Array objects change only while the GIL is held; kernels run without it, on copies.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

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

void bind_arrays(py::module_& module);
void bind_execution(py::module_& module);

}  // namespace kancil
