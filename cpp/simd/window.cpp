#include "simd/window.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// Calls body(position, lane offset, lanes, each_tap) for each output vector, where
// each_tap(visit) calls visit(input position, weight).
template <class Body>
KANCIL_INLINE void each_window(const WindowRow w, Body body) {
  const auto run = [&](int64_t lanes) {
    for (int64_t p = 0; p < w.width; ++p) {
      const Tap *begin = w.columns + w.starts[p], *end = w.columns + w.starts[p + 1];
      each_vector(lanes, [&](int64_t lane, int n) {
        body(p, lane, lanes, n, [&](auto visit) {
          for (const Tap* row = w.rows; row != w.rows + w.row_count; ++row)
            for (const Tap* column = begin; column != end; ++column)
              visit(row->position + column->position, row->weight * column->weight);
        });
      });
    }
  };
  w.lanes == W ? run(W) : run(w.lanes);
}

[[gnu::flatten]] void weighted_sum(const WindowRow& w) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_window(w, [=](int64_t p, int64_t lane, int64_t lanes, int n, auto each_tap) {
      Vec sum{};
      each_tap([&](int32_t at, float weight) { sum += weight * load(in + at * lanes + lane, n); });
      store(out + p * lanes + lane, sum, n);
    });
  });
}

[[gnu::flatten]] void maximum(const WindowRow& w, int32_t* winners) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_window(w, [=](int64_t p, int64_t lane, int64_t lanes, int n, auto each_tap) {
      Vec best = splat(-kInf);
      Ints winner = Ints{} - 1;
      if (w.row_count && w.starts[p] != w.starts[p + 1])
        winner = Ints{} + (w.rows->position + w.columns[w.starts[p]].position);
      each_tap([&](int32_t at, float) {
        const Vec v = load(in + at * lanes + lane, n);
        const Ints here = Ints{} + at;
        winner = v != v ? here : v > best ? here : winner;
        best = v != v ? v : v > best ? v : best;
      });
      store(out + p * lanes + lane, best, n);
      store(reinterpret_cast<float*>(winners) + p * lanes + lane, Vec(winner), n);
    });
  });
}

[[gnu::flatten]] void route(const WindowRow& w, const int32_t* winners, int32_t first) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_window(w, [=](int64_t p, int64_t lane, int64_t lanes, int n, auto each_tap) {
      Vec sum{};
      each_tap([&](int32_t at, float) {
        const int64_t i = at * lanes + lane;
        const Ints winner = Ints(load(reinterpret_cast<const float*>(winners) + i, n));
        sum += winner == static_cast<int32_t>(first + p) ? load(in + i, n) : Vec{};
      });
      store(out + p * lanes + lane, sum, n);
    });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(WindowLoops, weighted_sum, maximum, route)

}  // namespace kancil::simd
