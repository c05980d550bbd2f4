// The pass over targets finds each edge's weight P k and its score's gradient. If it keeps the two in
// `Job::kept`, the pass over sources is just two weighted sums: it computes no score, no dot product and no
// exponential.
#pragma once

#include "cpu/simd/sparse/sources.h"

namespace fastgat::cpu::FASTGAT_ISA {

// These heads of `Job::kept`, whose rows are the edges' positions in the graph.
template <class S>
struct KeptEdges {
  const typename Heads<S>::Column weights, d_scores;
  const int32_t* const upcoming_ids;

  FASTGAT_INLINE KeptEdges(const Job& job, const Heads<S>& heads)
      : weights(heads.stats(job.kept, 0)),
        d_scores(heads.stats(job.kept, 1)),
        upcoming_ids(heads.tile.upcoming_ids(kTermPrefetchEdges)) {}

  FASTGAT_INLINE void prefetch_after(int64_t e) const {
    const int64_t at = upcoming_ids[e] * weights.stride;
    __builtin_prefetch(weights.data + at), __builtin_prefetch(d_scores.data + at);
  }
  template <class P>
  FASTGAT_INLINE void keep(const Heads<S>& heads, P pack, Wide<S> weight, Wide<S> d_score) const {
    for_edges(pack, [&](int64_t e) FASTGAT_LAMBDA { prefetch_after(e); });
    pack.each(weight,
              [&](int64_t e, Narrow<S> v) FASTGAT_LAMBDA { heads.set(weights, heads.tile.edge[e], v); });
    pack.each(d_score,
              [&](int64_t e, Narrow<S> v) FASTGAT_LAMBDA { heads.set(d_scores, heads.tile.edge[e], v); });
  }
};

// Sums d_value, and on its way copies the scores' gradients to where `find_channel_gradients` reads them.
template <class S>
struct PassBackKept : Operation<true, false> {
  static constexpr bool kIsRare = false;
  struct Edges {
    Wide<S> weight;
  };

  const Heads<S> heads;
  const KeptEdges<S> kept;
  Narrow<S>* const d_scores;

  FASTGAT_INLINE PassBackKept(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : heads(heads), kept(job, heads), d_scores(static_cast<Narrow<S>*>(scratch.weights)) {}

  FASTGAT_INLINE int start(int64_t) const { return 0; }
  template <class P>
  FASTGAT_INLINE Edges begin(int, P pack) const {
    const auto read = [&](auto column) FASTGAT_LAMBDA {
      return pack.map([&](int64_t e) FASTGAT_LAMBDA { return heads.get(column, heads.tile.edge[e]); });
    };
    for_edges(pack, [&](int64_t e) FASTGAT_LAMBDA { kept.prefetch_after(e); });
    pack.set(d_scores, read(kept.d_scores));
    return {read(kept.weights)};
  }
  FASTGAT_INLINE Narrow<S> end(int, int64_t) const { return Narrow<S>{}; }
};

template <class T>
void kept_sources_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<Sum<T>>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    sweep<T>(PassBackKept<Sum<T>>(job, heads, scratch), source_operands(job), scratch);
    find_channel_gradients(job, heads, scratch, true);
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
