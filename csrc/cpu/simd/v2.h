// GATv2's scores and their gradients, as operations of a sweep.
#pragma once

#include "cpu/simd/heads.h"
#include "cpu/simd/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

// What they share: z = own + other + edge_feat.
template <class T, bool kEdgeFeat, bool kSums>
struct V2Operation : Operation<kSums, !kSums> {
  using S = Sum<T>;
  static constexpr bool kReadsOwn = true, kIsRare = kEdgeFeat;
  struct Edges {
    Wide<S> weight;
    const T* feat[kPackEdges];
    T* d_feat[kPackEdges];
  };

  const Heads<S> heads;
  Narrow<S>* const scores;  // for each edge of the tile: its score, or that score's gradient
  const int64_t offset;     // of these heads' features
  const int64_t requested;  // so much of an upcoming edge_feat; the processor follows the rest by itself
  const S* const att;
  const S slope;
  const View feat, d_feat;

  FASTGAT_INLINE V2Operation(const Job& job, const Heads<S>& heads, Narrow<S>* scores)
      : heads(heads),
        scores(scores),
        offset(heads.first * job.problem.channels),
        requested(std::min<int64_t>(heads.count * job.problem.channels, 256 / sizeof(T))),
        att(job.problem.in.att.template row<S>(0, 0) + offset),
        slope(job.problem.slope_below),
        feat(job.problem.in.edge_term),
        d_feat(job.grads.in.edge_term) {}

  FASTGAT_INLINE int start(int64_t) const { return 0; }
  template <int kCount>
  FASTGAT_INLINE Edges begin(int, Pack<S, kCount> pack) const {
    Edges edges{};
    if constexpr (kSums) edges.weight = pack.get(scores);
    for (int i = 0; kEdgeFeat && i < kCount; ++i) {
      const int64_t sample = heads.tile.sample, id = heads.edge_id(pack.r, pack.first + i);
      edges.feat[i] = feat.row<T>(sample, id) + offset;
      const T* ahead = feat.row<T>(sample, heads.upcoming_id(pack.r, pack.first + i)) + offset;
      for (int64_t at = 0; at < requested; at += 64 / sizeof(T)) __builtin_prefetch(ahead + at);
      if (d_feat) edges.d_feat[i] = d_feat.row<T>(sample, id) + offset;
    }
    return edges;
  }
  FASTGAT_INLINE Narrow<S> end(int, int64_t) const { return Narrow<S>{}; }

  template <class V>
  FASTGAT_INLINE V z(const Edges& edges, int i, Place at, V own, V other) const {
    return kEdgeFeat ? own + other + load<V>(edges.feat[i] + at.column) : own + other;
  }
  // x times LeakyReLU's derivative at z.
  template <class V>
  FASTGAT_INLINE V sloped(V x, V z) const {
    return z > 0 ? x : x * slope;
  }
};

// dot += att * LeakyReLU(z)
template <class T, bool kEdgeFeat>
struct V2Score : V2Operation<T, kEdgeFeat, false> {
  using Base = V2Operation<T, kEdgeFeat, false>;
  using Base::Base;
  using typename Base::Edges;

  template <class V>
  FASTGAT_INLINE void step(const Edges& edges, int i, Place at, V own, V other, V, V&, V&, V& dot) const {
    const V z = this->z(edges, i, at, own, other);
    dot = fma(load<V>(this->att + at.column), this->sloped(z, z), dot);
  }
  template <class P>
  FASTGAT_INLINE void take(int, const Edges&, P pack, Wide<Sum<T>> dots) const {
    pack.set(this->scores, dots);
  }
};

// With a score's gradient as the weight, and s the sum of weight * LeakyReLU'(z) over a row's edges, the
// gradient of the row's own features is att * s. That of att is the sum of weight * LeakyReLU(z), which the
// pass over targets takes edge by edge: the parts of z may be large and cancel. Where z itself is not needed,
// the loop only adds the weights at which z > 0.
template <class T, bool kEdgeFeat, bool kTargets>
struct V2Gradient : V2Operation<T, kEdgeFeat, true> {
  using Base = V2Operation<T, kEdgeFeat, true>;
  using Base::Base;
  using typename Base::Edges;
  using Weights = Wide<Sum<T>>;
  static constexpr bool kTotals = kTargets, kNeedsZ = kEdgeFeat || kTargets;

  FASTGAT_INLINE Weights start(int64_t) const { return Weights{}; }
  template <class P>
  FASTGAT_INLINE Edges begin(Weights& all, P pack) const {
    const Edges edges = Base::begin(0, pack);
    pack.advance(all, all + edges.weight);
    return edges;
  }
  template <class V>
  FASTGAT_INLINE void step(const Edges& edges, int i, Place at, V own, V other, V weight, V& sum, V& total,
                           V&) const {
    if constexpr (kNeedsZ) {
      const V z = this->z(edges, i, at, own, other), sloped = this->sloped(weight, z);
      sum += sloped;
      if constexpr (kTargets) total = fma(sloped, z, total);
      if constexpr (kTargets && kEdgeFeat) {
        if (edges.d_feat[i]) store(edges.d_feat[i] + at.column, sloped * load<V>(this->att + at.column));
      }
    } else {
      sum = add_where_greater(other, -own, sum, weight);
    }
  }
  FASTGAT_INLINE Narrow<Sum<T>> end(Weights all, int64_t) const { return narrowed(all) * this->slope; }
  template <class V>
  FASTGAT_INLINE V finish(Place at, V sum, V all_below) const {
    if constexpr (!kNeedsZ) sum = fma(splat<V>(1 - this->slope), sum, all_below);
    return sum * load<V>(this->att + at.column);
  }
};

// Fills `scores` for a tile, before edge_bias.
template <class T>
FASTGAT_INLINE void find_v2_scores(const Job& job, const Heads<Sum<T>>& heads, const Scratch& scratch,
                                   bool by_src, Narrow<Sum<T>>* scores) {
  const Problem& p = job.problem;
  if (!p.is_v2()) return;
  const Operands x{by_src ? p.in.src : p.in.dst, by_src ? p.in.dst : p.in.src, p.channels};
  if (p.in.edge_term) return sweep<T>(V2Score<T, true>(job, heads, scores), x, scratch);
  sweep<T>(V2Score<T, false>(job, heads, scores), x, scratch);
}

// The gradients that follow from those of a tile's scores.
template <class T, bool kTargets>
FASTGAT_INLINE void find_v2_gradients(const Job& job, const Heads<Sum<T>>& heads, const Scratch& scratch,
                                      Narrow<Sum<T>>* d_scores) {
  const Problem& p = job.problem;
  if (!p.is_v2()) return;
  const Operands x{kTargets ? p.in.dst : p.in.src,
                   kTargets ? p.in.src : p.in.dst,
                   p.channels,
                   kTargets ? job.grads.in.dst : job.grads.in.src,
                   job.partial.features,
                   job.streams};
  if (p.in.edge_term) return sweep<T>(V2Gradient<T, true, kTargets>(job, heads, d_scores), x, scratch);
  sweep<T>(V2Gradient<T, false, kTargets>(job, heads, d_scores), x, scratch);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
