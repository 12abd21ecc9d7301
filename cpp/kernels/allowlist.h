// The convolutions and products that oneDNN may run. It accepts many that it gets wrong, so it is
// given only those that the sweeps in tests/ops reach. Widen the sweeps before a bound here.
#pragma once

#include "kernels/conv/conv.h"
#include "kernels/product/matmul.h"

namespace kancil {

bool allowed(const Conv& conv);
bool allowed(const Matmul& matmul);

// Whether oneDNN took the problem, and with one of its generated kernels. The others are scalar
// loops, or call its GEMM, in which a signal's frame overwrites the heap.
bool allowed(const dnnl::primitive_desc& descriptor);
// The same for a convolution, whose tensors oneDNN has laid out like this, and which `adds` to y.
bool allowed(const Conv& conv, const dnnl::primitive_desc& descriptor, const Layout& x,
             const Layout& w, const Layout& y, bool adds);

}  // namespace kancil
