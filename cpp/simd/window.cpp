#include "simd/window.h"

#include "simd/vec.h"

namespace kancil::simd {
namespace {

// One vector of one output position, and a few of the input rows that it reads. If there are more,
// further passes follow, which are not `opening`. A `kColumns` of 0 stands for any number.
template <int kRows, int kColumns>
struct Cell {
  const Tap *rows, *columns;
  int64_t column_count, position, lane, lanes;
  int n;
  bool opening;

  int64_t out() const { return position * lanes + lane; }
  int64_t in(int row, Tap column) const {
    return rows[row].position * lanes + (column.position * lanes + lane);
  }
  template <class Visit>
  KANCIL_INLINE static void each_row(Visit visit) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) visit(row);
  }
  template <class Visit>
  KANCIL_INLINE void each_column(Visit visit, int first = 0) const {
    if constexpr (kColumns > 0) {
#pragma GCC unroll 4
      for (int i = first; i < kColumns; ++i) visit(columns[i]);
    } else {
      for (int64_t i = first; i < column_count; ++i) visit(columns[i]);
    }
  }
};

// Loops over a few columns would cost more than their work, so each run of positions with one
// small number of them gets straight code.
template <int kRows, bool kOneVector, class Body>
[[gnu::noinline, gnu::flatten]] void pass(const Windowing& w, const Tap* given, int64_t row,
                                          bool opening, Body body) {
  Tap rows[kRows + 1];
  for (int i = 0; i < kRows; ++i) rows[i] = given[i];
  const int64_t lanes = kOneVector ? W : w.lanes, width = w.width, *starts = w.columns.starts;
  const Tap* columns = w.columns.taps;
  for (int64_t p = 0; p < width;) {
    const int64_t count = starts[p + 1] - starts[p];
    with_count<5>(count > 4 || lanes % W || !kRows ? 1 : count + 1, [&](auto more) {
      constexpr int kColumns = kRows ? more.value - 1 : 0;
      do {
        const auto visit = [&](int64_t lane, int n) {
          body(Cell<kRows, kColumns>{rows, columns, count, row * width + p, lane, lanes, n,
                                     opening});
        };
        if constexpr (kColumns > 0)
          for (int64_t lane = 0; lane < lanes; lane += W) visit(lane, W);
        else
          each_vector(lanes, visit);
        columns += count;
      } while (++p < width && starts[p + 1] - starts[p] == count);
    });
  }
}

template <class Body>
KANCIL_INLINE void each_cell(const Windowing& w, Body body) {
  for (int64_t row = w.first; row < w.end; ++row) {
    Tap rows[kMostRows];
    int count = 0;
    bool opening = true;
    const auto run = [&] {
      with_count<kMostRows + 1>(count + 1, [&](auto more) {
        if (w.lanes == W) return pass<more.value - 1, true>(w, rows, row, opening, body);
        pass<more.value - 1, false>(w, rows, row, opening, body);
      });
      count = 0, opening = false;
    };
    for (const Tap* slice = w.slices; slice != w.slices_end; ++slice)
      for (int64_t i = w.rows.starts[row]; i < w.rows.starts[row + 1]; ++i) {
        const Tap tap = w.rows.taps[i];
        rows[count] = {int32_t((slice->position * w.in_height + tap.position) * w.in_width),
                       slice->weight * tap.weight};
        if (++count == kMostRows) run();
      }
    if (count || opening) run();
  }
  finish_stores(w.streams);
}

KANCIL_INLINE Ints load_ints(const int32_t* p, int n) {
  return Ints(load(reinterpret_cast<const float*>(p), n));
}

void weighted_sum(const Windowing& w) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_cell(w, [=, streams = w.streams](const auto c) {
      Vec sum = __builtin_expect(c.opening, true) ? Vec{} : load(out + c.out(), c.n);
      c.each_column([&](Tap column) {
        Vec down = -Vec{};
        c.each_row([&](int r) { down += c.rows[r].weight * load(in + c.in(r, column), c.n); });
        sum += column.weight * down;
      });
      store(out + c.out(), sum, c.n, streams);
    });
  });
}

struct Best {
  Vec value;
  Ints position;
  // The first of equal values wins, and NaN beats all.
  KANCIL_INLINE void meet(Best other) {
    const Ints better = (other.value > value) | (other.value != other.value);
    value = better ? other.value : value;
    position = better ? other.position : position;
  }
};

void maximum(const Windowing& w, int32_t* winners) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_cell(w, [=](const auto c) {
      Best best{splat(-kInf), Ints{} - 1};
      if (!c.opening) best = {load(out + c.out(), c.n), load_ints(winners + c.out(), c.n)};
      if (c.column_count > 0)
        c.each_row([&](int r) {
          const auto at = [&](Tap column) {
            return Best{load(in + c.in(r, column), c.n), Ints{} + column.position};
          };
          Best of_row = at(*c.columns);
          c.each_column([&](Tap column) { of_row.meet(at(column)); }, 1);
          of_row.position += c.rows[r].position;
          r == 0 && c.opening ? void(best = of_row) : best.meet(of_row);
        });
      store(out + c.out(), best.value, c.n);
      store(reinterpret_cast<float*>(winners) + c.out(), Vec(best.position), c.n);
    });
  });
}

void route(const Windowing& w, const int32_t* winners, int32_t first) {
  with_type(w.half, [&]<class T>(T) {
    const T* in = static_cast<const T*>(w.in);
    T* out = static_cast<T*>(w.out);
    each_cell(w, [=, streams = w.streams](const auto c) {
      Vec sum = __builtin_expect(c.opening, true) ? Vec{} : load(out + c.out(), c.n);
      const Ints here = Ints{} + static_cast<int32_t>(first + c.position);
      c.each_column([&](Tap column) {
        c.each_row([&](int r) {
          const int64_t i = c.in(r, column);
          sum += Vec(Ints(load(in + i, c.n)) & (load_ints(winners + i, c.n) == here));
        });
      });
      store(out + c.out(), sum, c.n, streams);
    });
  });
}

}  // namespace

KANCIL_EXPORT_LOOPS(WindowLoops, weighted_sum, maximum, route)

}  // namespace kancil::simd
