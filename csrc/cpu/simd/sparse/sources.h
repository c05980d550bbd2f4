// Backward's pass over sources. backward.h states the formulas.
#pragma once

#include "cpu/simd/sparse/backward.h"
#include "cpu/simd/sparse/channels.h"
#include "cpu/simd/sparse/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

// d_value, and the gradient of the source's score.
template <class S>
struct PassBack : Operation<true, true> {
  using N = Narrow<S>;
  using V = Wide<S>;
  using Record = Target<N>;
  static constexpr bool kIsRare = false;
  struct Row {
    V own, d_own;
  };
  struct Edges {
    V weight, softmax, factor, slope;  // weight = P k, and factor = k
  };

  const Heads<S> heads;
  const Target<N>* const targets;
  N* const swept;      // scores with channels, which become their gradients
  N* const attr_dots;  // <d_sums, edge_attr>, or null
  const typename Heads<S>::Column src, d_src, d_attention;
  const int64_t partial;

  FASTGAT_INLINE PassBack(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : heads(heads),
        targets(targets_of<S, N>(job, heads.tile.sample, heads.first)),
        swept(static_cast<N*>(scratch.weights)),
        attr_dots(job.problem.projected.features ? static_cast<N*>(scratch.g) : nullptr),
        src(heads.scores(job.problem.in.src)),
        d_src(heads.scores(job.grads.in.src)),
        d_attention(heads.column(job.grads.attention)),
        partial(job.partial.d_score) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {heads.has_channels ? V{} : for_each_edge(heads.get(src, heads.tile.first_row + r)), V{}};
  }
  FASTGAT_INLINE void prefetch(int64_t target) const {
    const Target<N>& record = targets[target];
    __builtin_prefetch(&record.score), __builtin_prefetch(&record.inverse_sum),
        __builtin_prefetch(&record.rest);
  }
  template <class P>
  FASTGAT_INLINE V target(N Record::* field, P pack) const {
    return pack.map([&](int64_t e) FASTGAT_LAMBDA { return targets[heads.tile.neighbor[e]].*field; });
  }
  template <class P>
  FASTGAT_INLINE Edges begin(Row& row, P pack) const {
    const auto [value, slope] = heads.score(
        pack, swept, [&]() FASTGAT_LAMBDA { return target(&Record::score, pack); },
        [&]() FASTGAT_LAMBDA { return row.own; });
    const V softmax = exp(value - target(&Record::shift, pack)) * target(&Record::inverse_sum, pack);
    const V factor = heads.scaled(splat<V>(1), pack);
    return {softmax * factor, softmax, factor, slope};
  }
  template <class P>
  FASTGAT_INLINE void take(Row& row, const Edges& edges, P pack, V dot) const {
    if (seldom(attr_dots)) dot += pack.get(attr_dots);
    if (seldom(d_attention)) dot += heads.get_edges(d_attention, pack);
    const V d_score =
        edges.softmax * (dot * edges.factor - target(&Record::delta, pack) - target(&Record::rest, pack));
    pack.advance(row.d_own, fma(d_score, edges.slope, row.d_own));
    pack.set(swept, d_score);
  }
  FASTGAT_INLINE N end(const Row& row, int64_t r) const {
    if (heads.tile.partial) {
      heads.partial(partial) = narrowed(row.d_own);
    } else if (d_src) {
      heads.set(d_src, heads.tile.first_row + r, narrowed(row.d_own));
    }
    return N{};
  }
};

FASTGAT_INLINE Operands source_operands(const Job& job) {
  return {job.problem.in.value, job.grads.out,     job.problem.width,
          job.grads.in.value,   job.partial.value, job.streams};
}

template <class T>
void sources_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  for_heads<S>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    const PassBack<S> op(job, heads, scratch);
    if (replay(op, job.dots)) return;
    find_scores(job, heads, scratch, true);
    if (op.attr_dots)
      EdgeAttr<S>::dots(job, heads, true, job.problem.projected.d_sums, nullptr, op.attr_dots);
    sweep<T>(op, source_operands(job), scratch);
    find_channel_gradients(job, heads, scratch, true);
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
