#include "simd/window.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// One output position, in a few vectors of channels that share the work of walking its taps.
template <int kCount>
struct Cell {
  const WindowRow& w;
  const Tap *begin, *end;
  int64_t position, lane, in_step, out_step;
  int lanes;

  int64_t out(int k) const { return position * w.lanes + lane + k * out_step; }

  // Calls visit(vector, offset in the input, input position, weight).
  template <class Visit>
  KANCIL_INLINE void each_tap(Visit visit) const {
    for (const Tap* row = w.rows; row != w.rows + w.row_count; ++row)
      for (const Tap* column = begin; column != end; ++column) {
        const int32_t at = row->position + column->position;
        each([&](int k) {
          visit(k, at * w.lanes + lane + k * in_step, at, row->weight * column->weight);
        });
      }
  }

  template <class Visit>
  KANCIL_INLINE static void each(Visit visit) {
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k) visit(k);
  }
};

// Calls body(cell, input, output). The vectors are those of several planes, or of one wide one.
template <class Body>
KANCIL_INLINE void each_cell(const WindowRow w, Body body) {
  with_type(w.half, [&]<class T>(T) {
    const auto run = [&]<int kCount>(Count<kCount>, int64_t p, int64_t lane, int64_t in_step,
                                     int64_t out_step, int n) {
      body(Cell<kCount>{w, w.columns + w.starts[p], w.columns + w.starts[p + 1], p, lane, in_step,
                        out_step, n},
           static_cast<const T*>(w.in), static_cast<T*>(w.out));
    };
    with_count<kMostPlanes>(w.planes, [&](auto planes) {
      for (int64_t p = 0; p < w.width; ++p) {
        int64_t lane = 0;
        for (; planes.value == 1 && lane + 4 * W <= w.lanes; lane += 4 * W)
          run(Count<4>{}, p, lane, W, W, W);
        each_vector(w.lanes - lane, [&](int64_t i, int n) {
          run(planes, p, lane + i, w.in_plane, w.out_plane, n);
        });
      }
    });
  });
}

[[gnu::flatten]] void weighted_sum(const WindowRow& w) {
  each_cell(w, []<int kCount>(const Cell<kCount> c, const auto* in, auto* out) {
    Vec sums[kCount] = {};
    c.each_tap([&](int k, int64_t i, int32_t, float weight) {
      sums[k] += weight * load(in + i, c.lanes);
    });
    c.each([&](int k) { store(out + c.out(k), sums[k], c.lanes); });
  });
}

[[gnu::flatten]] void maximum(const WindowRow& w, int32_t* winners) {
  each_cell(w, [=]<int kCount>(const Cell<kCount> c, const auto* in, auto* out) {
    Vec best[kCount];
    Ints winner[kCount];
    const int32_t first =
        c.w.row_count && c.begin != c.end ? c.w.rows->position + c.begin->position : -1;
    c.each([&](int k) { best[k] = splat(-kInf), winner[k] = Ints{} + first; });
    c.each_tap([&](int k, int64_t i, int32_t at, float) {
      const Vec v = load(in + i, c.lanes);
      const Ints here = Ints{} + at;
      winner[k] = v != v ? here : v > best[k] ? here : winner[k];
      best[k] = v != v ? v : v > best[k] ? v : best[k];
    });
    c.each([&](int k) {
      store(out + c.out(k), best[k], c.lanes);
      store(reinterpret_cast<float*>(winners) + c.out(k), Vec(winner[k]), c.lanes);
    });
  });
}

[[gnu::flatten]] void route(const WindowRow& w, const int32_t* winners, int32_t first) {
  each_cell(w, [=]<int kCount>(const Cell<kCount> c, const auto* in, auto* out) {
    Vec sums[kCount] = {};
    c.each_tap([&](int k, int64_t i, int32_t, float) {
      const Ints winner = Ints(load(reinterpret_cast<const float*>(winners) + i, c.lanes));
      sums[k] += winner == static_cast<int32_t>(first + c.position) ? load(in + i, c.lanes) : Vec{};
    });
    c.each([&](int k) { store(out + c.out(k), sums[k], c.lanes); });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(WindowLoops, weighted_sum, maximum, route)

}  // namespace kancil::simd
