// A strided matrix, as `Products` and `RowPass` take it. Strides count elements, and 0 repeats a number.
#pragma once

#include "cpu/kernels.h"

namespace fastgat::cpu {

template <class S>
struct Matrix {
  S* data = nullptr;
  int64_t row_stride = 0, column_stride = 1;
  int64_t head_stride = 0;  // where each head has a matrix of its own

  FASTGAT_INLINE Matrix transposed() const { return {data, column_stride, row_stride, head_stride}; }
  // The part from this row and column on.
  FASTGAT_INLINE Matrix from(int64_t row, int64_t column = 0) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, head_stride};
  }
  FASTGAT_INLINE operator Products::Matrices() const {
    return {data, {0, head_stride, row_stride, column_stride}};
  }
};

}  // namespace fastgat::cpu
