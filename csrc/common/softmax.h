// The state of a softmax over part of a row. V is a scalar or a SIMD vector.
#pragma once

#include <cmath>

#include "common/problem.h"

namespace fastgat {

template <class V>
struct Softmax {
  V max;  // the largest score that is not NaN
  V sum;  // of exp(score - shift()); it is NaN if any score is

  FASTGAT_INLINE static Softmax empty() { return {V{} - INFINITY, V{}}; }

  FASTGAT_INLINE void raise_max(V score) { max = score > max ? score : max; }

  // Both are 0 for a row with no finite score, so that its weights are 0 and not NaN.
  FASTGAT_INLINE V shift() const { return max == -INFINITY ? V{} : max; }
  FASTGAT_INLINE V inverse_sum() const { return sum == 0 ? V{} : 1 / sum; }
};

}  // namespace fastgat
