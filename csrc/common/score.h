// The activation of both score functions. V is a scalar or a SIMD vector.
#pragma once

#include "common/problem.h"

namespace fastgat {

// A slope for each side of zero: (1, a) is LeakyReLU, and (-1, -a) the negated one of pyGAT's sparse layer.
template <class V>
struct Activation {
  V above, below;

  FASTGAT_INLINE V slope(V z) const { return z > 0 ? above : below; }
  FASTGAT_INLINE V operator()(V z) const { return z * slope(z); }
};

}  // namespace fastgat
