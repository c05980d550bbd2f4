// Edge terms on GAT's fast path. They lie in the order of the edge list, which one of the passes meets in no
// order. So a tile copies its own to scratch, in the order and with the pitch of its weights.
#pragma once

#include "cpu/simd/additive/steps.h"
#include "cpu/simd/sparse/heads.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// A tile's copies. Each is null if the call lacks that term.
struct Terms {
  float *score, *bias, *weight;

  FASTGAT_INLINE Terms(const Job& job, const Scratch& scratch)
      : score(job.problem.in.edge_term ? static_cast<float*>(scratch.terms[0]) : nullptr),
        bias(job.problem.in.edge_bias ? static_cast<float*>(scratch.terms[1]) : nullptr),
        weight(job.problem.in.edge_weight ? static_cast<float*>(scratch.terms[2]) : nullptr) {}

  FASTGAT_INLINE bool change_scores() const { return score || bias; }
};

// What the gradients of edge terms need of each edge in a tile of sources, beside its dot product.
struct TermFactors {
  float *softmax, *delta, *slope;

  FASTGAT_INLINE explicit TermFactors(const Scratch& scratch)
      : softmax(static_cast<float*>(scratch.term_factors[0])),
        delta(static_cast<float*>(scratch.term_factors[1])),
        slope(static_cast<float*>(scratch.term_factors[2])) {}

  static FASTGAT_INLINE bool are_wanted(const Job& job) {
    return job.grads.in.edge_term || job.grads.in.edge_bias || job.grads.in.edge_weight;
  }
};

// Whether the pass over sources must weigh its edges with `Terms`, or leave `TermFactors`.
FASTGAT_INLINE bool backward_has_terms(const Job& job, const Scratch& scratch) {
  return Terms(job, scratch).change_scores() || TermFactors::are_wanted(job);
}

// Calls f(e, the edge's id) on a tile's edges, and requests the rows of `column` that come later.
template <int kPitch, class F>
FASTGAT_INLINE void for_edge_ids(const Tile tile, const typename Heads<float, kPitch>::Column column, F f) {
  const int32_t* upcoming = tile.upcoming_ids(kTermPrefetchEdges);
  for (int64_t e = 0, edges = tile.begin(tile.rows); e < edges; ++e) {
    __builtin_prefetch(column.data + upcoming[e] * column.stride);
    f(e, tile.edge[e]);
  }
}

template <int kPitch>
__attribute__((noinline)) void copy_in(const Heads<float, kPitch> heads, const View& term, float* copy) {
  const auto column = heads.column(term);
  for_edge_ids<kPitch>(heads.tile, column, [&](int64_t e, int64_t id) FASTGAT_LAMBDA {
    store_first(copy + e * kPitch, heads.get(column, id), kPitch);
  });
  store(copy + heads.tile.begin(heads.tile.rows) * kPitch, V{});  // a stale subnormal would slow spare lanes
}

template <int kPitch>
__attribute__((noinline)) void copy_out(const Heads<float, kPitch> heads, const float* copy,
                                        const View& gradient) {
  const auto column = heads.column(gradient);
  for_edge_ids<kPitch>(heads.tile, column, [&](int64_t e, int64_t id) FASTGAT_LAMBDA {
    heads.set(column, id, load<N>(copy + e * kPitch));
  });
}

template <int kPitch>
FASTGAT_INLINE void copy_terms(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch) {
  const Terms terms(job, scratch);
  if (terms.score) copy_in(heads, job.problem.in.edge_term, terms.score);
  if (terms.bias) copy_in(heads, job.problem.in.edge_bias, terms.bias);
  if (terms.weight) copy_in(heads, job.problem.in.edge_weight, terms.weight);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
