// The two passes over rows from which a layer's mean, skip, gate and bias are made.
#pragma once

#include "cpu/simd/node_scores.h"

namespace fastgat::cpu::FASTGAT_ISA {

template <class S, class F>
FASTGAT_INLINE void for_rows_of(const RowPass& p, F f) {
  for (int64_t r = 0; r < p.rows; ++r) {
    const auto row = [&](const Products::Matrices& m)
                         FASTGAT_LAMBDA { return static_cast<S*>(m.data) + r * m.strides[2]; };
    f(row(p.a), row(p.b), row(p.c));
  }
}

template <class S, bool kAdds>
void scale_rows_as(const RowPass p) {
  for_rows_of<S>(p, [&](const S* factor, const S* from, S* to) FASTGAT_LAMBDA {
    const S number = *factor;
    for_vectors_of_head<Wide<S>>(p.columns, [&](int64_t column, auto get, auto set) FASTGAT_LAMBDA {
      const auto lanes = get(from + column), times = splat<std::decay_t<decltype(lanes)>>(number);
      set(to + column, kAdds ? fma(times, lanes, get(to + column)) : times * lanes);
    });
  });
}

template <class S>
void dot_rows_as(const RowPass p) {
  using N = Narrow<S>;
  for_rows_of<S>(p, [&](const S* left, const S* right, S* to) FASTGAT_LAMBDA {
    N sums{};
    for_vectors_of_head<N>(p.columns, [&](int64_t column, auto get, auto) FASTGAT_LAMBDA {
      sums = fma(get(left + column), get(right + column), sums);
    });
    S sum = 0;
    unroll<kLanes<N>>([&](auto i) FASTGAT_LAMBDA { sum += sums[int(i)]; });
    *to = p.adds ? *to + sum : sum;
  });
}

inline void scale_rows(const RowPass& p) {
  if (p.is_double) return p.adds ? scale_rows_as<double, true>(p) : scale_rows_as<double, false>(p);
  p.adds ? scale_rows_as<float, true>(p) : scale_rows_as<float, false>(p);
}

inline void dot_rows(const RowPass& p) { p.is_double ? dot_rows_as<double>(p) : dot_rows_as<float>(p); }

}  // namespace fastgat::cpu::FASTGAT_ISA
