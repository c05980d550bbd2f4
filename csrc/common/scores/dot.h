// The graph transformer's score: e = scale * <dst, src>, where dst is the query and src the key.
#pragma once

#include "common/scores/policy.h"

namespace fastgat {

struct DotScore {
  static constexpr bool kHasChannels = true, kHasAtt = false, kIsActivated = false, kSrcIsValue = false;
  static constexpr bool kIsSymmetric = true;

  template <class V>
  FASTGAT_INLINE static Summand<V> summand(const ScoreConstants<V>&, const Channel<V>& c, V) {
    return {c.dst, c.src};
  }
  template <class V>
  FASTGAT_INLINE static V scaled(const ScoreConstants<V>& k, V sum) {
    return sum * k.scale;
  }

  template <class V>
  FASTGAT_INLINE static V by_dst(const ScoreConstants<V>&, const Channel<V>& c) {
    return c.src;
  }
  template <class V>
  FASTGAT_INLINE static V by_src(const ScoreConstants<V>&, const Channel<V>& c) {
    return c.dst;
  }
  template <class V>
  FASTGAT_INLINE static V factor(const ScoreConstants<V>& k, V) {
    return k.scale;
  }
};

}  // namespace fastgat
