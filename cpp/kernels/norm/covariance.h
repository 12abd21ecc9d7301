// The covariance of a tensor's channels over the batch, times some filters.
#pragma once

#include "kernels/product/block.h"
#include "simd/norm.h"

namespace kancil {

class Covariance {
 public:
  // For a blocked x. It adds its scratch memory to the kernel.
  Covariance(const Layout& x, int threads, Kernel& kernel);

  // Writes x less a `shift` that is near its mean, which may overwrite x; the mean of that, its
  // `drift`; and the covariance as a plain matrix.
  void measure(const Call& call, const float* x, float* centred, float* shift, float* drift,
               float* covariance) const;
  // Replaces `count` plain columns, no more than there are channels, with the covariance times
  // them. It applies them to x first, and so stays accurate where they cancel most of it.
  void times(const Call& call, const float* centred, const float* drift, float* columns,
             int64_t count) const;

 private:
  void each_tile(const Call& call, auto body) const;
  double mean_of_shares(const Call& call, int64_t row, int64_t column) const;
  View view(const float* x) const { return {x, matrix_.rows, matrix_.columns}; }

  Planes planes_;
  Matrix matrix_;
  int64_t channels_, pitch_, tile_, share_size_;
  Cut shares_;
  size_t sums_, tables_, rooms_, offsets_;
};

}  // namespace kancil
