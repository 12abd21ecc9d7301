// Ops that copy elements unchanged: joining, splitting and strided selection.
#include <emmintrin.h>

#include <cstring>

#include "kernels/kernel.h"
#include "kernels/odometer.h"

namespace kancil {
namespace {

// The first Format that one of the tensors has, if no block would straddle two parts.
Format shared_format(const std::vector<Layout>& given, const std::vector<Layout>& parts,
                     size_t axis) {
  for (const Layout& layout : given) {
    const Format format = layout.format().value_or(Format::plain);
    if (format == Format::plain) continue;
    if (axis != 1 || format == Format::channels_last) return format;
    const int64_t lanes = planes(layout.shape(), format).lanes;
    const auto whole = [&](const Layout& part) { return part.shape()[1] % lanes == 0; };
    return std::all_of(parts.begin(), parts.end() - 1, whole) ? format : Format::channels_last;
  }
  return Format::plain;
}

// If it `streams`, long aligned runs go past the cache, and need a fence afterwards.
void copy_run(std::byte* to, const std::byte* from, int64_t bytes, bool streams) {
  int64_t done = 0;
  if (streams && bytes >= 4096 && reinterpret_cast<uintptr_t>(to) % 16 == 0)
    for (; done + 64 <= bytes; done += 64)
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + i));
  std::memcpy(to + done, from + done, bytes - done);
}

// In a shared Format, the whole is rows that each hold one run of every part.
template <bool kJoin>
Kernel join_or_split(const Problem& p) {
  const size_t axis = p.op.number("axis");
  std::vector<Layout> parts = kJoin ? p.inputs : p.op.outputs;
  const Format format = shared_format(p.inputs, parts, axis);
  const Type type =
      std::ranges::all_of(p.inputs, &Layout::half) ? Type::bf16 : p.op.outputs[0].type();
  const Layout whole(kJoin ? p.result() : p.shape(0), type, format);
  const std::vector<Axis> axes = physical_axes(whole.shape(), format);
  const size_t cut = axis == 1 && format == Format::channels_last ? axes.size() - 1 : axis;
  int64_t rows = 1;
  for (size_t i = 0; i < cut; ++i) rows *= axes[i].extent;
  Shape starts = {0};
  for (Layout& part : parts) {
    part = Layout(part.shape(), type, format);
    starts.push_back(starts.back() + part.bytes() / rows);
  }
  const auto run = [rows, starts, streams = outgrows_cache(whole)](const Call& call) {
    const int64_t width = starts.back();
    std::byte* all = static_cast<std::byte*>(kJoin ? call.outputs[0] : call.inputs[0]);
    parallel_spans(rows * width / 2, [&](int64_t first, int64_t count) {
      const int64_t begin = 2 * first, end = begin + 2 * count;
      for (int64_t row = begin / width; row * width < end; ++row)
        for (size_t i = 0; i + 1 < starts.size(); ++i) {
          const int64_t start = row * width + starts[i], size = starts[i + 1] - starts[i];
          const int64_t from = std::max(begin, start), to = std::min(end, start + size);
          if (from >= to) continue;
          std::byte* part = static_cast<std::byte*>(kJoin ? call.inputs[i] : call.outputs[i]) +
                            row * size + (from - start);
          copy_run(kJoin ? all + from : part, kJoin ? part : all + from, to - from, streams);
        }
      if (streams) _mm_sfence();
    });
  };
  if (kJoin) return {"kancil:concat", parts, {whole}, run};
  return {"kancil:split", {whole}, parts, run};
}

// Element i of the dense tensor is element offset + sum(i * strides) of the other.
template <bool kGather>
Kernel strided(const Problem& p) {
  const Shape &shape = kGather ? p.result() : p.shape(0), strides = p.op.integers("strides");
  const Shape dense = row_major_strides(shape);
  Odometer<2> rows;
  for (size_t i = 0; i < shape.size(); ++i) rows.push(shape[i], {dense[i], strides[i]});
  const auto row = rows.pop();
  const int64_t offset = p.op.number("offset");
  return {"kancil:strided", p.inputs, p.op.outputs,
          [=, bytes = p.op.outputs[0].bytes()](const Call& call) {
            if (!kGather) zero_bytes(call.out(0), bytes);
            const int32_t* in = call.in<int32_t>(0);
            int32_t* out = call.out<int32_t>(0);
            parallel_for(rows.count(), row.extent, [&](int64_t index, int) {
              const auto [packed, spread] = rows.at(index);
              for (int64_t i = 0, step = row.steps[1], count = row.extent; i < count; ++i) {
                const int64_t far = offset + spread + i * step;
                out[kGather ? packed + i : far] = in[kGather ? far : packed + i];
              }
            });
          }};
}

const Family kConcat("concat", Family::kAll, join_or_split<true>, Family::kEmpty);
const Family kSplit("split", 1, join_or_split<false>);
const Family kGather("strided_gather", 0, strided<true>),
    kScatter("strided_scatter", 0, strided<false>);

}  // namespace
}  // namespace kancil
