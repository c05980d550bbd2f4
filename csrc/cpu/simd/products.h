// Matrix products on one thread. The result is cut into panels of a few vectors' width, and a panel into
// tiles whose sums stay in registers. Each sum runs over the inner axis in order, so no cut changes its bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// The rows [begin, end) of a block. products.cpp compiles it once, for all its callers.
template <class S>
void multiply_rows(const Products& p, int64_t block, int64_t begin, int64_t end);

inline void multiply(const Products& p, int64_t block, int64_t begin, int64_t end) {
  p.is_double ? multiply_rows<double>(p, block, begin, end) : multiply_rows<float>(p, block, begin, end);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
