// Wide rows cost more to gather twice than their dots cost to keep. So for plain GAT with wide heads, a first
// pass over sources finds d_value and every <d_out_i, value_j>, and the two usual passes replay them.
#pragma once

#include "cpu/simd/sparse/sources.h"

namespace fastgat::cpu::FASTGAT_ISA {

template <class S>
struct KeepDots : Operation<true, true> {
  using N = Narrow<S>;
  using V = Wide<S>;
  static constexpr bool kIsRare = false;
  struct Edges {
    V weight;
  };

  const Heads<S> heads;
  const typename Heads<S>::Column src, dst, shifts, inverse_sums, dots;
  const int32_t* const upcoming_ids;

  FASTGAT_INLINE KeepDots(const Job& job, const Heads<S>& heads)
      : heads(heads),
        src(heads.scores(job.problem.in.src)),
        dst(heads.scores(job.problem.in.dst)),
        shifts(heads.stats(job.problem.stats, 0)),
        inverse_sums(heads.stats(job.problem.stats, 1)),
        dots(heads.column(job.dots)),
        upcoming_ids(heads.tile.upcoming_ids(kMaxPrefetchEdges)) {}

  FASTGAT_INLINE V start(int64_t r) const { return for_each_edge(heads.get(src, heads.tile.first_row + r)); }
  FASTGAT_INLINE void prefetch(int64_t target) const {
    __builtin_prefetch(dst.data + target * dst.stride),
        __builtin_prefetch(shifts.data + target * shifts.stride);
  }
  template <class P>
  FASTGAT_INLINE Edges begin(V own, P pack) const {
    const auto target = [&](auto column) FASTGAT_LAMBDA {
      return pack.map([&](int64_t e) FASTGAT_LAMBDA { return heads.get(column, heads.tile.neighbor[e]); });
    };
    const V score = heads.scalar_score(target(dst), own, pack).value;
    return {heads.scaled(exp(score - target(shifts)) * target(inverse_sums), pack)};
  }
  template <class P>
  FASTGAT_INLINE void take(V, Edges, P pack, V dot) const {
    pack.each(dot, [&](int64_t e, N lanes) FASTGAT_LAMBDA {
      __builtin_prefetch(dots.data + upcoming_ids[e] * dots.stride);
      heads.set(dots, heads.tile.edge[e], lanes);
    });
  }
  FASTGAT_INLINE N end(V, int64_t) const { return N{}; }
};

template <class T>
void dots_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<Sum<T>>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    sweep<T>(KeepDots<Sum<T>>(job, heads), source_operands(job), scratch);
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
