// Sorting, and running sums, along one axis.
#include <bit>
#include <numeric>

#include "kernels/kernel.h"

namespace kancil {
namespace {

// Unsigned numbers in the same order. NaN is the largest, and the two zeros are equal.
uint32_t rank_of(int32_t x) { return uint32_t(x) ^ 0x80000000u; }
uint32_t rank_of(float x) {
  const uint32_t bits = x == 0 ? 0 : std::bit_cast<uint32_t>(x);
  return x != x ? UINT32_MAX : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The indices of each line's first elements in order. Equal ones keep theirs.
template <class T>
Kernel ranking_of(const Problem& p) {
  const size_t axis = p.op.number("axis");
  const int64_t extent = p.shape(0)[axis], inner = product(p.shape(0), axis + 1);
  const int64_t count = p.result()[axis], lines = product(p.shape(0)) / extent;
  const int64_t shares = std::min<int64_t>(lines, p.device.threads);
  const uint32_t flip = p.op.flag("descending") ? UINT32_MAX : 0;
  Kernel kernel{"kancil:ranking", p.inputs, p.op.outputs};
  kernel.run = [=, scratch = kernel.reserve<uint64_t>(shares * extent)](const Call& call) {
    parallel_for(shares, 8 * extent * ceil_div(lines, shares), [&](int64_t share, int) {
      uint64_t* keys = call.temporary<uint64_t>(scratch) + share * extent;
      for (int64_t line = lines * share / shares; line < lines * (share + 1) / shares; ++line) {
        const T* x = call.in<T>(0) + line / inner * extent * inner + line % inner;
        for (int64_t i = 0; i < extent; ++i)
          keys[i] = uint64_t{rank_of(x[i * inner]) ^ flip} << 32 | i;
        if (32 * count < extent) {
          std::partial_sort(keys, keys + count, keys + extent);
        } else {
          std::nth_element(keys, keys + count, keys + extent);
          std::sort(keys, keys + count);
        }
        int32_t* y = call.out<int32_t>(0) + line / inner * count * inner + line % inner;
        for (int64_t i = 0; i < count; ++i) y[i * inner] = static_cast<int32_t>(keys[i]);
      }
    });
  };
  return kernel;
}

Kernel ranking(const Problem& p) {
  return p.inputs[0].type() == Type::s32 ? ranking_of<int32_t>(p) : ranking_of<float>(p);
}

template <class T, class Total>
Kernel running_sum_of(const Problem& p) {
  constexpr int64_t kWidth = 64;
  constexpr bool kWhole = std::is_integral_v<T>;
  const size_t axis = p.op.number("axis");
  const int64_t extent = p.shape(0)[axis], inner = product(p.shape(0), axis + 1);
  const int64_t across = ceil_div(inner, kWidth), tasks = product(p.shape(0), 0, axis) * across;
  Kernel kernel{"kancil:running_sum", p.inputs, p.op.outputs};
  kernel.fallible = kWhole;
  kernel.run = [=, reverse = p.op.flag("reverse")](const Call& call) {
    std::atomic<bool> overflows = false;
    parallel_for(tasks, extent * std::min(inner, kWidth), [&](int64_t task, int) {
      const int64_t begin = task % across * kWidth, width = std::min(kWidth, inner - begin);
      const int64_t first = (task / across * extent + (reverse ? extent - 1 : 0)) * inner + begin;
      const int64_t step = reverse ? -inner : inner;
      const T* x = call.in<T>(0) + first;
      T* y = call.out<T>(0) + first;
      const auto add = [&](Total& total, int64_t at) {
        y[at] = static_cast<T>(total += x[at]);
        if (kWhole && y[at] != total) overflows = true;
      };
      Total alone = 0, totals[kWidth] = {};
      for (int64_t i = 0; width == 1 && i < extent; ++i) add(alone, i * step);
      for (int64_t i = 0; width > 1 && i < extent; ++i)
        for (int64_t j = 0; j < width; ++j) add(totals[j], i * step + j);
    });
    if (overflows) fail("cumsum: a result does not fit in int32; convert with as_type('float')");
  };
  return kernel;
}

Kernel running_sum(const Problem& p) {
  return p.inputs[0].type() == Type::s32 ? running_sum_of<int32_t, int64_t>(p)
                                         : running_sum_of<float, double>(p);
}

const Family kRanking("ranking", 0, ranking), kRunningSum("running_sum", 0, running_sum);

}  // namespace
}  // namespace kancil
