// Many small matrix products, at whose sizes BLAS libraries run at a fraction of their speed.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// kRows rows of one product, by kVectors vectors or else `width` columns. The sums stay in registers.
template <class V, int kRows, int kVectors, bool kIsWhole, class S>
FASTGAT_INLINE void multiply_tile(const Products& p, const S* a, const S* b, S* c, int64_t width) {
  const auto read = [&](const S* from)
                        FASTGAT_LAMBDA { return kIsWhole ? load<V>(from) : load_first<V>(from, width); };
  V sums[kRows * kVectors] = {};
  for (int64_t k = 0; k < p.inner; ++k) {
    V row[kVectors];
    unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { row[v] = read(b + k * p.b.strides[2] + v * kLanes<V>); });
    const S* factors = a + k * p.a.strides[3];
    unroll<kRows * kVectors>([&](auto i) FASTGAT_LAMBDA {
      sums[i] = fma(splat<V>(factors[i / kVectors * p.a.strides[2]]), row[i % kVectors], sums[i]);
    });
  }
  unroll<kRows * kVectors>([&](auto i) FASTGAT_LAMBDA {
    S* to = c + i / kVectors * p.c.strides[2] + i % kVectors * kLanes<V>;
    const V result = p.adds ? sums[i] + read(to) : sums[i];
    kIsWhole ? store(to, result) : store_first(to, result, width);
  });
}

template <class S>
__attribute__((noinline)) void multiply_rows(const Products p, int64_t block, int64_t begin, int64_t end) {
  using N = Narrow<S>;
  using V = Wide<S>;
  constexpr int kRows = 8;
  const auto across = [&](auto rows, int64_t row) FASTGAT_LAMBDA {
    constexpr int kCount = decltype(rows)::value, kHalf = (kCount + 1) / 2;
    for (int64_t head = 0; head < p.heads; ++head) {
      const auto at = [&](const Products::Matrices& m, int64_t first_row) FASTGAT_LAMBDA {
        return static_cast<S*>(m.data) + block * m.strides[0] + head * m.strides[1] +
               first_row * m.strides[2];
      };
      S *a = at(p.a, row), *b = at(p.b, 0), *c = at(p.c, row);
      int64_t n = 0;
      // Half of the rows by two vectors load less for each product than all rows by one.
      for (; n + 2 * kLanes<V> <= p.columns; n += 2 * kLanes<V>) {
        for (int64_t r = 0; r < kCount; r += kHalf)
          multiply_tile<V, kHalf, 2, true>(p, a + r * p.a.strides[2], b + n, c + r * p.c.strides[2] + n, 0);
      }
      for (; n + kLanes<N> <= p.columns; n += kLanes<N>)
        multiply_tile<N, kCount, 1, true>(p, a, b + n, c + n, 0);
      if (n < p.columns) multiply_tile<N, kCount, 1, false>(p, a, b + n, c + n, p.columns - n);
    }
  };
  int64_t row = begin;
  for (; row + kRows <= end; row += kRows) across(std::integral_constant<int, kRows>{}, row);
  for (; row < end; ++row) across(std::integral_constant<int, 1>{}, row);
}

// They are compiled once, in kernels.cpp.
extern template void multiply_rows<float>(Products, int64_t, int64_t, int64_t);
extern template void multiply_rows<double>(Products, int64_t, int64_t, int64_t);

inline void multiply(const Products& p, int64_t block, int64_t begin, int64_t end) {
  p.is_double ? multiply_rows<double>(p, block, begin, end) : multiply_rows<float>(p, block, begin, end);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
