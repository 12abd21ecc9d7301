// im2col and its adjoint, over any number of spatial axes, on plain tensors.
#include "kernels/sliding.h"

namespace kancil {
namespace {

// Calls row(input offset, begin, end, output row) for each row of outputs of one tap. Outputs
// [begin, end) of the row are inside the input, and output o reads offset + o * stride.
template <class Row>
void each_row(const Sliding& s, const Shape& in_strides, int64_t tap, size_t axis, int64_t offset,
              bool inside, int64_t index, Row& row) {
  const int64_t later = product(s.kernel, axis + 1);
  const int64_t shift = tap / later * s.dilation[axis] - s.before[axis], stride = s.stride[axis];
  const int64_t end =
      std::min(s.out[axis], ceil_div(std::max<int64_t>(s.in[axis] - shift, 0), stride));
  const int64_t begin = std::min(end, ceil_div(std::max<int64_t>(-shift, 0), stride));
  if (axis + 1 == s.rank()) return row(offset + shift, inside ? begin : 0, inside ? end : 0, index);
  for (int64_t o = 0; o < s.out[axis]; ++o) {
    const int64_t at = offset + (o * stride + shift) * in_strides[axis];
    const bool within = inside && o >= begin && o < end;
    each_row(s, in_strides, tap % later, axis + 1, at, within, index * s.out[axis] + o, row);
  }
}

template <bool kUnfold>
Kernel columns(const Problem& p) {
  const Shape& image = kUnfold ? p.shape(0) : p.result();
  const Sliding s{{image.begin() + 2, image.end()}, p.op.integers("positions"),
                  p.op.integers("window"),          p.op.integers("stride"),
                  p.op.integers("dilation"),        p.op.integers("pad_begin")};
  const int64_t maps = image[0] * image[1], taps = product(s.kernel);
  const int64_t cells = product(s.in), positions = product(s.out);
  const Shape in_strides = row_major_strides(s.in);
  return {
      kUnfold ? "kancil:im2col" : "kancil:col2im", p.inputs, p.op.outputs, [=](const Call& call) {
        const int64_t width = s.out.back(), stride = s.stride.back();
        parallel_for(maps, taps * positions, [&](int64_t map, int) {
          float* pixels =
              static_cast<float*>(kUnfold ? call.inputs[0] : call.outputs[0]) + map * cells;
          float* cols = static_cast<float*>(kUnfold ? call.outputs[0] : call.inputs[0]) +
                        map * taps * positions;
          if (!kUnfold) std::fill_n(pixels, cells, 0.f);
          auto row = [&](int64_t offset, int64_t begin, int64_t end, int64_t index) {
            float* __restrict line = cols + index * width, * __restrict source = pixels + offset;
            if (kUnfold) {
              std::fill(line, line + begin, 0.f);
              std::fill(line + end, line + width, 0.f);
            }
            const auto move = [&](int64_t step) {
              for (int64_t o = begin; o < end; ++o)
                kUnfold ? line[o] = source[o * step] : source[o * step] += line[o];
            };
            stride == 1 ? move(1) : stride == 2 ? move(2) : move(stride);
          };
          for (int64_t tap = 0; tap < taps; ++tap, cols += positions)
            each_row(s, in_strides, tap, 0, 0, true, 0, row);
        });
      }};
}

const Family kIm2col("im2col", 0, columns<true>), kCol2im("col2im", 0, columns<false>);

}  // namespace
}  // namespace kancil
