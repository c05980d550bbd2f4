// The three matrix products of a block. Each keeps eight vectors of sums in registers, which is enough to
// hide the latency of two multiply-add units.
#pragma once

#include "cpu/simd/dense/tile.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Calls done(m, v, sum) with the sum over k < count of scalar(k, m) * vector(k, v).
template <class V, int kVectors, class Scalar, class Vector, class Done>
FASTGAT_INLINE void multiply(int64_t count, Scalar scalar, Vector vector, Done done) {
  constexpr int kScalars = std::min(8 / kVectors, 2 * kLanes<Wide<Element<V>>>);
  V sums[kScalars][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < count; ++k) {
    V vectors[kVectors];
    unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { vectors[v] = vector(k, v); });
    unroll<kScalars>([&](auto m) FASTGAT_LAMBDA {
      const V factor = splat<V>(scalar(k, m));
      unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { sums[m][v] = fma(factor, vectors[v], sums[m][v]); });
    });
  }
  unroll<kScalars>([&](auto m) FASTGAT_LAMBDA {
    unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { done(m, v, sums[m][v]); });
  });
}

// to(m)[0:width] += the sum over k < count of scalar(k, m) * from(k)[0:width], for each m < rows.
template <class S, class Scalar, class From, class To>
FASTGAT_INLINE void add_weighted_rows(int64_t rows, int64_t count, int64_t width, Scalar scalar, From from,
                                      To to) {
  int64_t d = 0;
  const auto panels = [&](auto zero, auto vectors, int64_t end) FASTGAT_LAMBDA {
    using V = decltype(zero);
    constexpr int kVectors = vectors, kStep = std::min(8 / kVectors, 2 * kLanes<Wide<S>>);
    for (; d + kVectors * kLanes<V> <= end; d += kVectors * kLanes<V>) {
      for (int64_t first = 0; first < rows; first += kStep) {
        multiply<V, kVectors>(
            count, [&](int64_t k, int m) FASTGAT_LAMBDA { return scalar(k, first + m); },
            [&](int64_t k, int v) FASTGAT_LAMBDA { return load<V>(from(k) + d + v * kLanes<V>); },
            [&](int m, int v, V sum) FASTGAT_LAMBDA {
              S* at = to(first + m) + d + v * kLanes<V>;
              store(at, load<V>(at) + sum);
            });
      }
    }
  };
  const int64_t padded = round_up(width, kLanes<Narrow<S>>);
  panels(Wide<S>{}, std::integral_constant<int, 2>{}, padded);
  panels(Wide<S>{}, std::integral_constant<int, 1>{}, padded);
  if constexpr (sizeof(Wide<S>) > kNarrowBytes) panels(Narrow<S>{}, std::integral_constant<int, 1>{}, padded);
}

// targets[r] += sum over k of weights[k][r] * sources[column[k]]
template <class S>
__attribute__((noinline)) void gather_sources(const uint32_t* column, int64_t count, int64_t rows,
                                              const Line<Wide<S>>* weights, const Matrix<S> sources,
                                              const Matrix<S> targets) {
  add_weighted_rows<S>(
      rows, count, sources.width, [&](int64_t k, int64_t r) FASTGAT_LAMBDA { return weights[k][r]; },
      [&](int64_t k) FASTGAT_LAMBDA { return sources[column[k]]; },
      [&](int64_t r) FASTGAT_LAMBDA { return targets[r]; });
}

// sources[column[k]] += sum over r of weights[k][r] * targets[r]
template <class S>
__attribute__((noinline)) void scatter_targets(const uint32_t* column, int64_t count, int64_t rows,
                                               const Line<Wide<S>>* weights, const Matrix<S> targets,
                                               const Matrix<S> sources) {
  add_weighted_rows<S>(
      count, rows, sources.width, [&](int64_t r, int64_t k) FASTGAT_LAMBDA { return weights[k][r]; },
      [&](int64_t r) FASTGAT_LAMBDA { return targets[r]; },
      [&](int64_t k) FASTGAT_LAMBDA { return sources[column[k]]; });
}

// dots[k][r] = sum over d of targets[d][r] * sources[column[k]][d]
template <class S>
__attribute__((noinline)) void dot_pairs(const uint32_t* column, int64_t count, const Line<Wide<S>>* targets,
                                         const Matrix<S> sources, Line<Wide<S>>* dots) {
  using V = Wide<S>;
  for (int64_t k = 0; k < count; k += 4) {
    const S* row[4];
    unroll<4>([&](auto m) FASTGAT_LAMBDA { row[m] = sources[column[k + m]]; });
    multiply<V, 2>(
        sources.width, [&](int64_t d, int m) FASTGAT_LAMBDA { return row[m][d]; },
        [&](int64_t d, int h) FASTGAT_LAMBDA { return targets[d].half[h]; },
        [&](int m, int h, V sum) FASTGAT_LAMBDA { dots[k + m].half[h] = sum; });
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
