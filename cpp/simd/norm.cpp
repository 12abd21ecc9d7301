#include "simd/norm.h"

#include "simd/functions.h"

namespace kancil::simd {
namespace {

// Up to a vector's width of columns, down some rows.
struct Strip {
  int64_t offset, step, rows, column;

  // Calls body(element offset) for each row.
  template <class Body>
  KANCIL_INLINE void each(Body body) const {
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) body(offset + row * step);
  }

  // Adds to `sums` whatever body(element offset, sums) does. The rows take turns at several sets,
  // so that an addition need not wait for the one before it.
  template <int kSets, int kCount, class Body>
  KANCIL_INLINE void sum(Vec (&sums)[kCount], Body body) const {
    Vec sets[kSets][kCount] = {};
    int64_t row = 0;
    for (; row + kSets <= rows; row += kSets)
#pragma GCC unroll 4
      for (int k = 0; k < kSets; ++k) body(offset + (row + k) * step, sets[k]);
    for (; row < rows; ++row) body(offset + row * step, sums);
#pragma GCC unroll 12
    for (int i = 0; i < kSets * kCount; ++i) sums[i % kCount] += sets[i / kCount][i % kCount];
  }
};

// Calls body(strip, lanes) over the piece. Wide rows go a few at a time, which keeps the reads in
// streams that the prefetcher can follow while a column's sums stay in registers.
template <class Body>
KANCIL_INLINE void each_strip(const NormPiece piece, Body body) {
  const int64_t height = piece.width <= 2 * W ? 128 : 8;
  const int64_t full_rows = piece.length / piece.width, rest = piece.length % piece.width;
  for (int64_t plane = 0; plane < piece.planes; ++plane) {
    for (int64_t row = 0; row < full_rows + (rest > 0);) {
      const int64_t rows = row < full_rows ? least(height, full_rows - row) : 1;
      const int64_t start = piece.offset + plane * piece.step + row * piece.width;
      each_vector(row < full_rows ? piece.width : rest, [&](int64_t column, int n) {
        body(Strip{start + column, piece.width, rows, column}, n);
      });
      row += rows;
    }
  }
}

// Both directions normalize by this one formula, and so agree on which side of a bound a value is.
struct Affine {
  Vec mean, gain, bias;
  KANCIL_INLINE Affine(const float* table, int64_t width, int n)
      : mean(load(table + kMean * width, n)),
        gain(load(table + kGain * width, n)),
        bias(load(table + kBias * width, n)) {}
  KANCIL_INLINE Vec of_distance(Vec d) const { return d * gain + bias; }
  KANCIL_INLINE Vec operator()(Vec x) const { return of_distance(x - mean); }
};

// NaN lets the gradient pass.
struct Gate {
  Vec low, high;
  KANCIL_INLINE explicit Gate(const NormBackward& b)
      : low(gate_bound(splat(b.low))), high(gate_bound(splat(b.high))) {}
  KANCIL_INLINE Vec operator()(Vec v, Vec g) const { return (v <= low) | (v >= high) ? Vec{} : g; }
};

KANCIL_INLINE void add_to(float* sums, Vec v, int n) { store(sums, load(sums, n) + v, n); }

[[gnu::flatten]] void moments(const NormPiece& piece, const void* data, float* sums) {
  const int64_t width = piece.width;
  __builtin_memset(sums + width, 0, 2 * width * sizeof(float));
  with_type(piece.half, [&]<class T>(T) {
    const T* x = static_cast<const T*>(data);
    each_vector(piece.lanes,
                [&](int64_t i, int n) { store(sums + i, load(x + piece.offset + i, n), n); });
    for (int64_t i = piece.lanes; i < width; ++i) sums[i] = sums[i - piece.lanes];
    each_strip(piece, [=](const Strip strip, int n) {
      const Vec shift = load(sums + strip.column, n);
      Vec totals[2] = {};
      strip.sum<4>(totals, [&](int64_t i, Vec* own) {
        const Vec d = load(x + i, n) - shift;
        own[0] += d;
        own[1] += d * d;
      });
      for (int k = 0; k < 2; ++k) add_to(sums + (k + 1) * width + strip.column, totals[k], n);
    });
  });
}

[[gnu::flatten]] void apply(const NormPiece& piece, const NormForward& f, const float* table) {
  const int64_t width = piece.width;
  const int64_t next = piece.next;
  const Vec low = splat(f.low), high = splat(f.high);
  const bool streams = f.streams;
  with_type(piece.half, [&]<class T>(T) {
    const T *x = static_cast<const T*>(f.x), *residual = static_cast<const T*>(f.residual);
    T* y = static_cast<T*>(f.y);
    each_strip(piece, [=](const Strip strip, int n) {
      const Affine normalized(table + strip.column, width, n);
      strip.each([&](int64_t i) {
        __builtin_prefetch(x + i + next, 0, 1);
        Vec v = normalized(load(x + i, n));
        if (residual) v += load(residual + i, n);
        store(y + i, clip(v, low, high), n, streams);
      });
    });
  });
  finish_stores(streams);
}

[[gnu::flatten]] void normalize(const NormPiece& piece, const void* data, int64_t at, int64_t count,
                                const float* table, int64_t column, float* out) {
  const int64_t width = piece.width;
  with_type(piece.half, [&]<class T>(T) {
    const T* x = static_cast<const T*>(data) + at;
    if (width == W) {
      const Affine normalized(table, W, W);
      return each_vector(count,
                         [=](int64_t i, int n) { store(out + i, normalized(load(x + i, n)), n); });
    }
    each_strip({0, 1, 0, count, width, piece.lanes, false, 0}, [=](const Strip strip, int n) {
      const Affine normalized(table + column + strip.column, width, n);
      strip.each([&](int64_t i) { store(out + i, normalized(load(x + i, n)), n); });
    });
  });
}

[[gnu::flatten]] void gradient_sums(const NormPiece& piece, const NormBackward& b,
                                    const float* table, void* place, float* sums) {
  const int64_t width = piece.width;
  const Gate pass(b);
  __builtin_memset(sums, 0, 3 * width * sizeof(float));
  with_type(piece.half, [&]<class T>(T) {
    const T *x = static_cast<const T*>(b.x), *dy = static_cast<const T*>(b.dy);
    const T *dy2 = static_cast<const T*>(b.dy2), *gate = static_cast<const T*>(b.gate);
    T* kept = static_cast<T*>(place);
    with_flag(b.gated, [&](auto gated) {
      each_strip(piece, [=](const Strip strip, int n) {
        const Affine normalized(table + strip.column, width, n);
        Vec totals[3] = {};
        strip.sum<2>(totals, [&](int64_t i, Vec* own) {
          const Vec d = load(x + i, n) - normalized.mean;
          Vec g = load(dy + i, n);
          if (dy2) g += load(dy2 + i, n);
          if (gated) g = pass(gate ? load(gate + i, n) : normalized.of_distance(d), g);
          if (kept) store(kept + i, g, n);
          own[0] += g;
          own[1] += g * d;
          own[2] += d;
        });
        for (int k = 0; k < 3; ++k) add_to(sums + k * width + strip.column, totals[k], n);
      });
    });
  });
}

[[gnu::flatten]] void gradient(const NormPiece& piece, const NormBackward& back, const float* table,
                               bool frozen, const void* term, void* result) {
  const int64_t width = piece.width, next = piece.next;
  const Gate pass(back);
  with_type(piece.half, [&]<class T>(T) {
    const T *x = static_cast<const T*>(back.x), *dy = static_cast<const T*>(back.dy);
    const T* addend = static_cast<const T*>(term);
    T* dx = static_cast<T*>(result);
    with_flag(back.gated, [&](auto gated) {
      each_strip(piece, [=](const Strip strip, int n) {
        const float* own = table + strip.column;
        const Affine normalized(own, width, n);
        const Vec a = load(own + kOfGradient * width, n), b = load(own + kOfDistance * width, n);
        const Vec c = load(own + kLevel * width, n);
        strip.each([&](int64_t i) {
          __builtin_prefetch(x + i + next, 0, 1), __builtin_prefetch(dy + i + next, 0, 1);
          const Vec d = load(x + i, n) - normalized.mean;
          const Vec g = gated ? pass(normalized.of_distance(d), load(dy + i, n)) : load(dy + i, n);
          const Vec v = frozen ? a * g : a * g + (b * d + c);
          store(dx + i, addend ? v + load(addend + i, n) : v, n);
        });
      });
    });
  });
}

// Averages kCount terms along a row, moving to double precision every few hundred vectors.
template <int kCount, class Terms>
KANCIL_INLINE void row_means(int64_t width, double (&means)[kCount], Terms terms) {
  for (int64_t start = 0; start < width; start += 256 * W) {
    // Two sets of sums, so that an addition need not wait for the one before it.
    Vec even[kCount] = {}, odd[kCount] = {};
    const int64_t end = least(start + 256 * W, width);
    int64_t at = start;
    for (; at + 2 * W <= end; at += 2 * W) terms(at, W, even), terms(at + W, W, odd);
    each_vector(end - at, [&](int64_t i, int n) { terms(at + i, n, even); });
    for (int k = 0; k < kCount; ++k) means[k] += total(even[k] + odd[k]);
  }
  for (double& mean : means) mean *= 1.0 / width;
}

// Calls each stage for a few rows before the next stage, since each ends in a long chain of sums
// and divisions, which short rows could not otherwise overlap. A stage takes (row, its place).
constexpr int64_t kRowsAtOnce = 8;
template <class... Stage>
KANCIL_INLINE void in_stages(const NormRows& r, Stage... stages) {
  const int64_t most = r.width <= 256 ? kRowsAtOnce : r.width <= 1024 ? 2 : 1;
  for (int64_t first = 0; first < r.rows; first += most) {
    const auto run = [&, count = least(most, r.rows - first)](auto stage) {
      for (int64_t k = 0; k < count; ++k) stage(first + k, k);
    };
    (run(stages), ...);
  }
}

[[gnu::flatten]] void rows(const NormRows& r, const float* bias, float* out, float* means,
                           float* variances) {
  const int64_t width = r.width, ahead = least(kRowsAtOnce * width, 2048);
  const float* scale = r.scale;
  float drifts[kRowsAtOnce], gains[kRowsAtOnce];
  in_stages(
      r,
      [&](int64_t row, int64_t) {
        const float *x = r.x + row * width, shift = *x;
        double rough[1] = {};
        row_means(width, rough, [&](int64_t i, int n, Vec* sums) {
          sums[0] += first_lanes(load(x + i, n) - shift, n);
        });
        means[row] = shift + rough[0];
      },
      [&](int64_t row, int64_t k) {
        const float *x = r.x + row * width, mean = means[row];
        double fine[2] = {};
        row_means(width, fine, [&](int64_t i, int n, Vec* sums) {
          __builtin_prefetch(out + row * width + i, 1);
          const Vec d = first_lanes(load(x + i, n) - mean, n);
          sums[0] += d;
          sums[1] += d * d;
        });
        drifts[k] = fine[0], variances[row] = __builtin_fabs(fine[1] - fine[0] * fine[0]);
        gains[k] = 1 / __builtin_sqrtf(variances[row] + r.eps);
      },
      [&](int64_t row, int64_t k) {
        const float *x = r.x + row * width, mean = means[row], drift = drifts[k], gain = gains[k];
        each_vector(width, [=, y = out + row * width](int64_t i, int n) {
          __builtin_prefetch(x + ahead + i);
          const Vec normal = (load(x + i, n) - mean - drift) * gain;
          store(y + i, normal * load(scale + i, n) + load(bias + i, n), n);
        });
      });
}

[[gnu::flatten]] void rows_gradient(const NormRows& r, const float* given, const float* means,
                                    const float* variances, float* out, float* dscale,
                                    float* dbias) {
  const int64_t width = r.width, ahead = least(kRowsAtOnce * width, 2048);
  const float* scale = r.scale;
  struct {
    float gain, level, drift, slope;
  } found[kRowsAtOnce];
  in_stages(
      r,
      [&](int64_t row, int64_t k) {
        const float *x = r.x + row * width, *dy = given + row * width;
        const float mean = means[row], gain = 1 / __builtin_sqrtf(variances[row] + r.eps);
        double m[3] = {};
        row_means(width, m, [&](int64_t i, int n, Vec* sums) {
          const Vec d = first_lanes(load(x + i, n) - mean, n);
          const Vec g = load(dy + i, n) * load(scale + i, n);
          sums[0] += g;
          sums[1] += g * d;
          sums[2] += d;
        });
        found[k] = {gain, float(m[0]), float(m[2]), float((m[1] - m[2] * m[0]) * gain)};
      },
      [&](int64_t row, int64_t k) {
        const float *x = r.x + row * width, *dy = given + row * width, mean = means[row];
        each_vector(width, [=, own = found[k], dx = out + row * width](int64_t i, int n) {
          __builtin_prefetch(x + ahead + i), __builtin_prefetch(dy + ahead + i);
          const Vec normal = (load(x + i, n) - mean - own.drift) * own.gain, g = load(dy + i, n);
          store(dx + i, own.gain * (g * load(scale + i, n) - own.level - normal * own.slope), n);
          add_to(dscale + i, g * normal, n);
          add_to(dbias + i, g, n);
        });
      });
}

}  // namespace

KANCIL_EXPORT_LOOPS(NormLoops, moments, apply, normalize, gradient_sums, gradient, rows,
                    rows_gradient)

}  // namespace kancil::simd
