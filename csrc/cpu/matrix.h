// One matrix of `Products`. Strides of 0 repeat a number.
#pragma once

#include "cpu/kernels.h"

namespace fastgat::cpu {

template <class S>
struct Matrix {
  S* data;
  int64_t row_stride = 0, column_stride = 0;

  FASTGAT_INLINE operator Products::Matrices() const { return {data, {0, 0, row_stride, column_stride}}; }
};

}  // namespace fastgat::cpu
