// The list of scores. policy.h says what each one defines.
#pragma once

#include <stdexcept>

#include "common/scores/additive.h"
#include "common/scores/dot.h"
#include "common/scores/gatv2.h"

namespace fastgat {

// Calls f with a value of the problem's policy. The order is that of fastgat/backends/scores.py.
template <class F>
auto with_score(const Problem& p, F&& f) {
  switch (p.score) {
    case 0:
      return f(AdditiveScore{});
    case 1:
      return f(Gatv2Score{});
    case 2:
      return f(DotScore{});
    default:
      throw std::invalid_argument("the compiled kernels do not have this score: build fastgat again");
  }
}

}  // namespace fastgat
