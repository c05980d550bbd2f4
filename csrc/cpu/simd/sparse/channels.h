// Scores with channels, and their gradients. Only these sweeps are compiled for each policy, in channels.cpp.
#pragma once

#include "cpu/simd/sparse/edge_attr.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Both take a tile and the vector of heads from `first_head` on. `by_src` says that its rows are sources.
void sweep_scores(const Job& job, const Tile& tile, int64_t first_head, const Scratch& scratch, bool by_src);
void sweep_gradients(const Job& job, const Tile& tile, int64_t first_head, const Scratch& scratch,
                     bool by_src);

// If the score has channels, fills `scratch.weights` with the tile's scores before edge_bias.
template <class S>
FASTGAT_INLINE void find_scores(const Job& job, const Heads<S>& heads, const Scratch& scratch, bool by_src) {
  if (!heads.has_channels) return;
  sweep_scores(job, Tile(heads.tile), heads.first, scratch, by_src);
  const View& query = job.problem.projected.query;
  auto* scores = static_cast<Narrow<S>*>(scratch.weights);
  if (query) EdgeAttr<S>::dots(job, heads, by_src, query, scores, scores);
}

// If the score has channels, turns its gradients in `scratch.weights` into those of the rows' own features.
// The pass over targets also finds those of att and edge_term.
template <class S>
FASTGAT_INLINE void find_channel_gradients(const Job& job, const Heads<S>& heads, const Scratch& scratch,
                                           bool by_src) {
  if (heads.has_channels) sweep_gradients(job, Tile(heads.tile), heads.first, scratch, by_src);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
