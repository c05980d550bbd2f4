// What a score is. Its policy is a struct with no state, whose functions take scalars or SIMD vectors V.
// Before edge_bias, an edge's score is a sum over a head's channels, of which a score without channels has
// one:
//
//   e = scaled(k, sum over channels of left * right), with {left, right} = summand(k, channel, att)
//
// The caller multiplies and adds, because each backend fuses the two in its own way. Each derivative is split
// into a part that differs between edges and a `factor` that does not, so a kernel applies that once for a
// row:
//
//   de / d_dst = by_dst(k, channel) * factor(k, att)      de / d_src = by_src(k, channel) * factor(k, att)
//
// A policy also has these constants, which are all that a kernel may ask of it:
//
//   kHasChannels  src, dst and edge_term are features [heads, C]. If not, they are one number for each head.
//   kHasAtt       There is a parameter att [heads, C], with de / d_att = by_src * z. If not, att is ignored.
//   kIsActivated  The summand is att * activation(z), so by_dst and by_src are both activation.slope(z).
//                 Only such a score has an edge_term, whose derivative is that of src. With channels, it
//                 also defines times_slope and summand_of_shared_att, as in gatv2.h.
//   kIsSymmetric  Swapping dst and src changes no bit of the summand, so one loop serves both directions.
//   kSrcIsValue   Layers usually pass one tensor as src and as value, so that it pays to read it once.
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

// The numbers of a call that a score may read: `k` above.
template <class V>
struct ScoreConstants {
  Activation<V> activation;
  V scale;

  // S is the type of V's lanes. Subtracting zero copies a number to each of them, and keeps -0.
  template <class S>
  FASTGAT_INLINE static ScoreConstants of(const Problem& p) {
    return {{S(p.slope_above) - V{}, S(p.slope_below) - V{}}, S(p.scale) - V{}};
  }
};

// One channel of an edge. The first sum commutes, so walks over targets and over sources get the same bits.
template <class V>
struct Channel {
  V dst, src, z;

  FASTGAT_INLINE Channel(V dst, V src) : dst(dst), src(src), z(dst + src) {}
  FASTGAT_INLINE Channel(V dst, V src, V edge_term) : dst(dst), src(src), z(dst + src + edge_term) {}
};

template <class V>
struct Summand {
  V left, right;
};

}  // namespace fastgat
