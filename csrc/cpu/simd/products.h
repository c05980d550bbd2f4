// Many small matrix products, at whose sizes BLAS libraries run at a fraction of their speed.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// kRows rows of one product, by `width` columns. The sums stay in registers.
template <class V, int kRows, bool kIsWhole, class S>
FASTGAT_INLINE void multiply_tile(const Products& p, const S* a, const S* b, S* c, int64_t width) {
  const auto read = [&](const S* from)
                        FASTGAT_LAMBDA { return kIsWhole ? load<V>(from) : load_first<V>(from, width); };
  V sums[kRows] = {};
  for (int64_t k = 0; k < p.inner; ++k) {
    const V row = read(b + k * p.b.strides[2]);
    const S* factors = a + k * p.a.strides[3];
    unroll<kRows>([&](auto r)
                      FASTGAT_LAMBDA { sums[r] = fma(splat<V>(factors[r * p.a.strides[2]]), row, sums[r]); });
  }
  unroll<kRows>([&](auto r) FASTGAT_LAMBDA {
    S* to = c + r * p.c.strides[2];
    const V result = p.adds ? sums[r] + read(to) : sums[r];
    kIsWhole ? store(to, result) : store_first(to, result, width);
  });
}

template <class S>
void multiply_rows(const Products& p, int64_t block, int64_t begin, int64_t end) {
  using V = Narrow<S>;
  constexpr int kRows = 8;
  const auto across = [&](auto rows, int64_t row) FASTGAT_LAMBDA {
    for (int64_t head = 0; head < p.heads; ++head) {
      const auto at = [&](const Products::Matrices& m, int64_t first_row) FASTGAT_LAMBDA {
        return static_cast<S*>(m.data) + block * m.strides[0] + head * m.strides[1] +
               first_row * m.strides[2];
      };
      S *a = at(p.a, row), *b = at(p.b, 0), *c = at(p.c, row);
      int64_t n = 0;
      for (; n + kLanes<V> <= p.columns; n += kLanes<V>)
        multiply_tile<V, decltype(rows)::value, true>(p, a, b + n, c + n, kLanes<V>);
      if (n < p.columns) multiply_tile<V, decltype(rows)::value, false>(p, a, b + n, c + n, p.columns - n);
    }
  };
  int64_t row = begin;
  for (; row + kRows <= end; row += kRows) across(std::integral_constant<int, kRows>{}, row);
  for (; row < end; ++row) across(std::integral_constant<int, 1>{}, row);
}

inline void multiply(const Products& p, int64_t block, int64_t begin, int64_t end) {
  p.is_double ? multiply_rows<double>(p, block, begin, end) : multiply_rows<float>(p, block, begin, end);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
