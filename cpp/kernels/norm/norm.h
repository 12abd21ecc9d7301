// Batch normalization on oneDNN's primitives.
#pragma once

#include "kernels/kernel.h"

namespace kancil {

// (x, scale, bias, mean, variance) to y.
Kernel onednn_batch_norm(const Problem& p, const Layout& x);
// (x, dy, scale, mean, variance) to (dx, dscale, dbias).
Kernel onednn_batch_norm_backward(const Problem& p, const Layout& x);

}  // namespace kancil
