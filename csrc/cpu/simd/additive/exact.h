// The scores' gradients with a dot product for each edge, for the rows that cpu/doubts.h picks. These are
// the general kernels' operations, driven without a sweep, which would need heads of at least a vector.
#pragma once

#include "cpu/simd/additive/dots.h"
#include "cpu/simd/sparse/sources.h"
#include "cpu/simd/sparse/targets.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// Runs `op` on a tile of one row, with the dot products of its features in `own` and its neighbours' in
// `other`. It calls then(what `op.begin` gave, pack) after each pack.
template <class T, class Op, class Then>
FASTGAT_INLINE void take_dots(const Op op, const View& own, const View& other, int64_t width, Then then) {
  const Tile& tile = op.heads.tile;
  const int64_t column = op.heads.first * width;
  const T* mine = own.row<T>(tile.sample, tile.first_row) + column;
  const auto dots = [&](int64_t e) FASTGAT_LAMBDA {
    const T* theirs = other.row<T>(tile.sample, tile.neighbor[e]) + column;
    return head_dots<kLanes<N>>(mine, theirs, op.heads.count, width);
  };
  auto row = op.start(0);
  op.heads.for_packs(0, [&](auto pack) FASTGAT_LAMBDA {
    const auto edges = op.begin(row, pack);
    op.take(row, edges, pack, pack.map(dots));
    then(edges, pack);
  });
  op.end(row, 0);
}

template <class T>
void exact_deltas_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<float>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    take_dots<T>(FindDeltas<float>(job, heads, scratch), job.grads.out, job.problem.in.value,
                 job.problem.width, [](auto, auto) FASTGAT_LAMBDA {});
  });
}

template <class T>
void exact_sources_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<float>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    const PassBack<float> op(job, heads, scratch);
    const auto d_bias = heads.column(job.grads.in.edge_bias), d_term = heads.column(job.grads.in.edge_term);
    const auto pass_to_terms = [&](auto edges, auto pack) FASTGAT_LAMBDA {
      if (d_bias) heads.set_edges(d_bias, pack, pack.get(op.swept));
      if (d_term) heads.set_edges(d_term, pack, pack.get(op.swept) * edges.slope);
    };
    take_dots<T>(op, job.problem.in.value, job.grads.out, job.problem.width, pass_to_terms);
  });
}

inline void exact_sources_merge(const Job& job, const Hub& hub) {
  add_chunks<float>(hub, job.partial.d_score, job.problem.heads,
                    job.grads.in.src.row<float>(hub.sample, hub.row));
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
