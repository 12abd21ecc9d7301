#include <cstring>

#include "kernels/int8/int8.h"

namespace kancil {
namespace {

// Without VNNI, oneDNN's sums saturate unless the weights are narrow, and ours measure as faster.
Kernel choose(const Problem& p) {
  const Int8Conv conv(p);
  if (machine().vnni || (p.device.onednn_only && conv.narrow))
    if (std::optional<Kernel> kernel = onednn_int8_conv(conv, p)) return *kernel;
  return direct_int8_conv(conv, p.device.threads);
}

const Family kConv("int8_conv", 0, choose);

}  // namespace

void gather(const uint8_t* x, const Shape& size, int64_t channels, const Box& box, uint8_t zero,
            uint8_t* to) {
  const int64_t row = box.extent[2] * channels;
  const int64_t before = std::clamp<int64_t>(-box.first[2], 0, box.extent[2]) * channels;
  const int64_t end =
      std::clamp(size[2] - box.first[2], before / channels, box.extent[2]) * channels;
  for (int64_t d = box.first[0]; d < box.first[0] + box.extent[0]; ++d)
    for (int64_t h = box.first[1]; h < box.first[1] + box.extent[1]; ++h, to += row) {
      const int64_t copied = d >= 0 && d < size[0] && h >= 0 && h < size[1] ? end - before : 0;
      std::memset(to, zero, before);
      if (copied)
        std::memcpy(to + before,
                    x + ((d * size[1] + h) * size[2] + box.first[2]) * channels + before, copied);
      std::memset(to + before + copied, zero, row - before - copied);
    }
}

Int8Conv::Int8Conv(const Problem& p)
    : form(p.op.text("form")),
      y(p.result()),
      groups(p.op.number("groups")),
      zero(p.op.number("zero")),
      narrow(p.op.flag("narrow")) {
  const Shape &x = p.shape(0), &w = p.shape(1), &out = p.result();
  const bool rows = form.ends_with("rows");
  if (rows) {
    batch = 1, in_channels = x.back(), out_channels = out.back();
    const Shape count = {product(x) / in_channels};
    window = {count, count, {1}, {1}, {1}, {0}};
  } else {
    batch = x[0], in_channels = x[1], out_channels = out[1];
    window = {{x.begin() + 2, x.end()}, {out.begin() + 2, out.end()}, {w.begin() + 2, w.end()},
              p.op.integers("stride"),  p.op.integers("dilation"),    p.op.integers("pad_begin")};
  }
  taps = product(window.kernel);
  const std::vector<double>&scaling = p.op.numbers("scaling"), &sum = p.op.numbers("sum"),
        &bounds = p.op.numbers("bounds");
  gain = scaling[0], bias_gain = scaling[1], shift = scaling[2];
  const auto at = [](const std::vector<double>& all, size_t i) {
    return all.empty() ? 0.f : float(all[i]);
  };
  ending = {bounds.empty(), !sum.empty(), at(bounds, 0), at(bounds, 1), at(sum, 0),
            at(sum, 1),     at(sum, 2),   at(sum, 3),    at(sum, 4)};
  y = ending.floats ? Layout(out, Type::f32, rows ? Format::plain : Format::channels_last)
                    : codes_of(out, rows);
  operands = {codes_of(x, rows), {w, Type::s8}, p.inputs[2], p.inputs[3]};
  if (ending.adds) operands.push_back(y);
}

Kernel Int8Conv::kernel(int64_t slots) const {
  Kernel kernel{"kancil:int8", operands, {y}};
  kernel.reserve(2 * slots);
  if (ending.adds) kernel.may_overwrite = {{0, 4}};
  kernel.flops =
      2.0 * batch * product(form == "transposed" ? window.in : window.out) * operands[1].count();
  return kernel;
}

int64_t Int8Conv::weight_at(int64_t out, int64_t in, int64_t tap) const {
  const int64_t ins = in_channels / groups, outs = out_channels / groups;
  if (form == "conv" || form == "turned_rows") return (out * ins + in) * taps + tap;
  return ((out / outs * ins + in) * outs + out % outs) * taps + tap;
}

}  // namespace kancil
