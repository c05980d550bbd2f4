// GAT's score: e = activation(z), with z = dst + src + edge_term.
#pragma once

#include "common/scores/policy.h"

namespace fastgat {

struct AdditiveScore {
  static constexpr bool kHasChannels = false, kHasAtt = false, kIsActivated = true, kSrcIsValue = false;
  static constexpr bool kIsSymmetric = true;

  template <class V>
  FASTGAT_INLINE static Summand<V> summand(const ScoreConstants<V>& k, const Channel<V>& c, V) {
    return {c.z, k.activation.slope(c.z)};
  }
  template <class V>
  FASTGAT_INLINE static V scaled(const ScoreConstants<V>&, V sum) {
    return sum;
  }

  template <class V>
  FASTGAT_INLINE static V by_dst(const ScoreConstants<V>& k, const Channel<V>& c) {
    return k.activation.slope(c.z);
  }
  template <class V>
  FASTGAT_INLINE static V by_src(const ScoreConstants<V>& k, const Channel<V>& c) {
    return k.activation.slope(c.z);
  }
  template <class V>
  FASTGAT_INLINE static V factor(const ScoreConstants<V>&, V) {
    return V{} + 1;
  }
};

}  // namespace fastgat
