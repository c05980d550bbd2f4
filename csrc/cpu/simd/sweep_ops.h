// What a sweep does with one vector of a neighbour's features.
#pragma once

#include "common/score.h"
#include "cpu/simd/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Where a tile's edges are found in per-edge tensors and in dropout's hash.
struct EdgeIds {
  int64_t row_step, neighbor_step;  // both 0 on a sparse graph

  FASTGAT_INLINE EdgeIds(const Problem& p, bool by_src)
      : row_step(!p.is_dense ? 0
                 : by_src    ? 1
                             : p.by_src.count),
        neighbor_step(!p.is_dense ? 0
                      : by_src    ? p.by_src.count
                                  : 1) {}
  FASTGAT_INLINE int64_t operator()(const Tile& tile, int64_t row, int64_t e) const {
    return row_step ? row * row_step + tile.neighbor[e] * neighbor_step : tile.edge[e];
  }
};

// An operation may add to `sum` (one per row), `total` (one per tile) and `dot` (one per edge and head).
struct Operation {
  static constexpr bool kSums = false, kTotals = false, kDots = false, kReadsOwn = true, kIsCommon = true;
  struct Edge {};

  FASTGAT_INLINE Edge edge(const Tile&, int64_t, int64_t) const { return {}; }
  template <class V>
  FASTGAT_INLINE V finish(int64_t, Place, V sum) const {
    return sum;
  }
};

// sum += weight * other, and dot += own * other.
template <bool kWithSums, bool kWithDots>
struct Linear : Operation {
  static constexpr bool kSums = kWithSums, kDots = kWithDots, kReadsOwn = kWithDots;

  template <class V>
  FASTGAT_INLINE void step(Edge, Place, V own, V other, V weight, V& sum, V&, V& dot) const {
    if constexpr (kSums) sum = fma(weight, other, sum);
    if constexpr (kDots) dot = fma(own, other, dot);
  }
};

// A weighted sum, times a factor for each row and head.
template <class S>
struct ScaledSum : Linear<true, false> {
  const S* scales;
  int64_t pitch;

  template <class V>
  FASTGAT_INLINE V finish(int64_t r, Place at, V sum) const {
    return sum * scales[r * pitch + at.head];
  }
};

// What GATv2's operations share: z = own + other + edge_feat.
template <class T, bool kEdgeFeat>
struct V2Operation : Operation {
  using S = Sum<T>;
  static constexpr bool kIsCommon = !kEdgeFeat;
  struct Edge {
    const T* feat;
    T* d_feat;
  };

  const S* att;
  S above, below;
  View feat, d_feat;
  EdgeIds ids;

  FASTGAT_INLINE V2Operation(const Job& job, bool by_src)
      : att(job.problem.in.att.template row<S>(0, 0)),
        above(job.problem.slope_above),
        below(job.problem.slope_below),
        feat(job.problem.in.edge_term),
        d_feat(job.grads.in.edge_term),
        ids(job.problem, by_src) {}

  FASTGAT_INLINE Edge edge(const Tile& tile, int64_t row, int64_t e) const {
    if constexpr (!kEdgeFeat) return {};
    const int64_t id = ids(tile, row, e);
    return {feat.row<T>(tile.sample, id), d_feat ? d_feat.row<T>(tile.sample, id) : nullptr};
  }
  template <class V>
  FASTGAT_INLINE V z(Edge edge, Place at, V own, V other) const {
    return kEdgeFeat ? own + other + load<V>(edge.feat + at.column) : own + other;
  }
  template <class V>
  FASTGAT_INLINE Activation<V> activation() const {
    return {splat<V>(above), splat<V>(below)};
  }
};

// dot += att * LeakyReLU(z)
template <class T, bool kEdgeFeat>
struct V2Score : V2Operation<T, kEdgeFeat> {
  using Base = V2Operation<T, kEdgeFeat>;
  using Base::Base;
  static constexpr bool kDots = true;

  template <class V>
  FASTGAT_INLINE void step(typename Base::Edge edge, Place at, V own, V other, V, V&, V&, V& dot) const {
    const V z = this->z(edge, at, own, other);
    dot = fma(load<V>(this->att + at.column), this->template activation<V>()(z), dot);
  }
};

// With a score's gradient as the weight: the gradient of the row's own features and, in the pass over
// targets, those of att and edge_feat.
template <class T, bool kEdgeFeat, bool kTargets>
struct V2Gradient : V2Operation<T, kEdgeFeat> {
  using Base = V2Operation<T, kEdgeFeat>;
  using Base::Base;
  static constexpr bool kSums = true, kTotals = kTargets;

  template <class V>
  FASTGAT_INLINE void step(typename Base::Edge edge, Place at, V own, V other, V weight, V& sum, V& total,
                           V&) const {
    const V z = this->z(edge, at, own, other), sloped = weight * this->template activation<V>().slope(z);
    sum += sloped;
    if constexpr (kTargets) total = fma(sloped, z, total);
    if constexpr (kTargets && kEdgeFeat) {
      if (edge.d_feat) store(edge.d_feat + at.column, finish(0, at, sloped));
    }
  }
  template <class V>
  FASTGAT_INLINE V finish(int64_t, Place at, V sum) const {
    return sum * load<V>(this->att + at.column);
  }
};

// GATv2's scores for a tile, before edge_bias.
template <class T>
void sweep_v2_scores(const Job& job, const Tile& tile, const Scratch& scratch, bool by_src, Sum<T>* scores) {
  const Problem& p = job.problem;
  const Operands<T> x{by_src ? p.in.src : p.in.dst, by_src ? p.in.dst : p.in.src, p.channels, nullptr,
                      scores};
  if (p.in.edge_term) return sweep(job, tile, scratch, x, V2Score<T, true>(job, by_src));
  sweep(job, tile, scratch, x, V2Score<T, false>(job, by_src));
}

// The gradients that follow from those of GATv2's scores.
template <class T, bool kTargets>
void sweep_v2_gradients(const Job& job, const Tile& tile, const Scratch& scratch, const Sum<T>* d_scores) {
  const Problem& p = job.problem;
  const Operands<T> x{kTargets ? p.in.dst : p.in.src,
                      kTargets ? p.in.src : p.in.dst,
                      p.channels,
                      d_scores,
                      nullptr,
                      kTargets ? job.grads.in.dst : job.grads.in.src,
                      job.partial.features};
  if (p.in.edge_term) return sweep(job, tile, scratch, x, V2Gradient<T, true, kTargets>(job, !kTargets));
  sweep(job, tile, scratch, x, V2Gradient<T, false, kTargets>(job, !kTargets));
}

}  // namespace fastgat::cpu::FASTGAT_ISA
