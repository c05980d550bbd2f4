// GATv2's scores and their gradients, as operations of a sweep.
#pragma once

#include "cpu/simd/heads.h"
#include "cpu/simd/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

// What they share: z = own + other + edge_feat.
template <class T, bool kEdgeFeat, bool kSums>
struct V2Operation : Operation<kSums, !kSums> {
  using S = Sum<T>;
  static constexpr bool kReadsOwn = true, kIsPlain = false, kIsRare = kEdgeFeat;
  struct Edge {
    Narrow<S> weight;
    const T* feat;
    T* d_feat;
  };

  const Heads<S, false> heads;
  Narrow<S>* const scores;  // for each edge of the tile: its score, or that score's gradient
  const int64_t offset;     // of these heads' features
  const S* const att;
  const S above, below;
  const View feat, d_feat;

  FASTGAT_INLINE V2Operation(const Job& job, const Heads<S, false>& heads, Narrow<S>* scores)
      : heads(heads),
        scores(scores),
        offset(heads.first * job.problem.channels),
        att(job.problem.in.att.template row<S>(0, 0) + offset),
        above(job.problem.slope_above),
        below(job.problem.slope_below),
        feat(job.problem.in.edge_term),
        d_feat(job.grads.in.edge_term) {}

  FASTGAT_INLINE int64_t start(int64_t r) const { return r; }
  FASTGAT_INLINE Edge edge(int64_t r, int64_t e) const {
    Edge edge{};
    if constexpr (kSums) edge.weight = scores[e];
    if constexpr (kEdgeFeat) {
      const int64_t sample = heads.tile.sample, id = heads.edge_id(r, e);
      edge.feat = feat.row<T>(sample, id) + offset;
      if (d_feat) edge.d_feat = d_feat.row<T>(sample, id) + offset;
    }
    return edge;
  }
  FASTGAT_INLINE Narrow<S> end(int64_t, int64_t) const { return Narrow<S>{}; }

  template <class V>
  FASTGAT_INLINE V z(const Edge& edge, Place at, V own, V other) const {
    return kEdgeFeat ? own + other + load<V>(edge.feat + at.column) : own + other;
  }
  template <class V>
  FASTGAT_INLINE Activation<V> activation() const {
    return {splat<V>(above), splat<V>(below)};
  }
};

// dot += att * LeakyReLU(z)
template <class T, bool kEdgeFeat>
struct V2Score : V2Operation<T, kEdgeFeat, false> {
  using Base = V2Operation<T, kEdgeFeat, false>;
  using Base::Base;
  using typename Base::Edge;

  template <class V>
  FASTGAT_INLINE void step(const Edge& edge, Place at, V own, V other, V, V&, V&, V& dot) const {
    const V z = this->z(edge, at, own, other);
    dot = fma(load<V>(this->att + at.column), this->template activation<V>()(z), dot);
  }
  FASTGAT_INLINE void take(int64_t, const Edge&, int64_t e, Narrow<Sum<T>> dots) const {
    this->scores[e] = dots;
  }
};

// With a score's gradient as the weight: the gradient of the row's own features and, in the pass over
// targets, those of att and edge_feat.
template <class T, bool kEdgeFeat, bool kTargets>
struct V2Gradient : V2Operation<T, kEdgeFeat, true> {
  using Base = V2Operation<T, kEdgeFeat, true>;
  using Base::Base;
  static constexpr bool kTotals = kTargets;

  template <class V>
  FASTGAT_INLINE void step(const typename Base::Edge& edge, Place at, V own, V other, V weight, V& sum,
                           V& total, V&) const {
    const V z = this->z(edge, at, own, other), sloped = weight * this->template activation<V>().slope(z);
    sum += sloped;
    if constexpr (kTargets) total = fma(sloped, z, total);
    if constexpr (kTargets && kEdgeFeat) {
      if (edge.d_feat) store(edge.d_feat + at.column, finish(at, sloped, 0));
    }
  }
  template <class V>
  FASTGAT_INLINE V finish(Place at, V sum, Element<V>) const {
    return sum * load<V>(this->att + at.column);
  }
};

// Fills `scores` for a tile, before edge_bias.
template <class T, class H>
FASTGAT_INLINE void find_v2_scores(const Job& job, const H& heads, const Scratch& scratch, bool by_src,
                                   Narrow<Sum<T>>* scores) {
  if constexpr (std::is_same_v<H, Heads<Sum<T>, false>>) {
    const Problem& p = job.problem;
    if (!p.is_v2()) return;
    const Operands x{by_src ? p.in.src : p.in.dst, by_src ? p.in.dst : p.in.src, p.channels};
    if (p.in.edge_term) return sweep<T>(V2Score<T, true>(job, heads, scores), x, scratch);
    sweep<T>(V2Score<T, false>(job, heads, scores), x, scratch);
  }
}

// The gradients that follow from those of a tile's scores.
template <class T, bool kTargets>
FASTGAT_INLINE void find_v2_gradients(const Job& job, const Heads<Sum<T>, false>& heads,
                                      const Scratch& scratch, Narrow<Sum<T>>* d_scores) {
  const Problem& p = job.problem;
  if (!p.is_v2()) return;
  const Operands x{kTargets ? p.in.dst : p.in.src, kTargets ? p.in.src : p.in.dst, p.channels,
                   kTargets ? job.grads.in.dst : job.grads.in.src, job.partial.features};
  if (p.in.edge_term) return sweep<T>(V2Gradient<T, true, kTargets>(job, heads, d_scores), x, scratch);
  sweep<T>(V2Gradient<T, false, kTargets>(job, heads, d_scores), x, scratch);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
