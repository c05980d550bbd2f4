// GATv2's score: e = sum over channels of att * activation(z). It is GAT's in each channel, times att.
#pragma once

#include "common/scores/additive.h"

namespace fastgat {

struct Gatv2Score : AdditiveScore {
  static constexpr bool kHasChannels = true, kHasAtt = true, kSrcIsValue = true;

  // x * by_src. GATv2's slope above zero is always 1, so under AVX-512 this is one masked product.
  template <class V>
  FASTGAT_INLINE static V times_slope(const ScoreConstants<V>& k, const Channel<V>& c, V x) {
    return c.z > 0 ? x : x * k.activation.below;
  }

  template <class V>
  FASTGAT_INLINE static Summand<V> summand(const ScoreConstants<V>& k, const Channel<V>& c, V att) {
    return {att, times_slope(k, c, c.z)};
  }
  // The same but for rounding, with one product fewer for each edge in a loop whose edges share `att`.
  template <class V>
  FASTGAT_INLINE static Summand<V> summand_of_shared_att(const ScoreConstants<V>& k, const Channel<V>& c,
                                                         V att) {
    return {Activation<V>{k.activation.above * att, k.activation.below * att}.slope(c.z), c.z};
  }

  template <class V>
  FASTGAT_INLINE static V factor(const ScoreConstants<V>&, V att) {
    return att;
  }
};

}  // namespace fastgat
