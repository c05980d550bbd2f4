// Gradients, in a pass over targets and one over sources, so that each row has one writer. With P the
// recomputed softmax and k the product of dropout's factor and edge_weight:
//
//   g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
//   d_e_ij = P_ij (g_ij - delta_i)                       d_value_j = sum_i P_ij k_ij d_out_i
#pragma once

#include "cpu/simd/forward.h"

namespace fastgat::cpu::FASTGAT_ISA {

// All that a source needs of a target, in two cache lines.
template <class V>
struct Target {
  V score, shift, inverse_sum, delta;
};

// The records of one sample and vector of heads, one for each target.
template <class S, class N>
FASTGAT_INLINE Target<N>* targets_of(const Job& job, int64_t sample, int64_t first_head) {
  const int64_t block = (sample * job.pitch + first_head) / kLanes<Narrow<S>>;
  return static_cast<Target<N>*>(job.targets) + block * job.problem.by_dst.count;
}

// Sums over a target's edges, with P not yet divided by the row's sum. They give delta and GAT's
// d_score_dst = sum_j slope P g - delta sum_j slope P, so one visit of the edges is enough.
template <class V>
struct TargetSums {
  V g, sloped_g, sloped;

  FASTGAT_INLINE V delta(V inverse_sum) const { return g * inverse_sum; }
  FASTGAT_INLINE V d_score(V inverse_sum) const {
    return (sloped_g - delta(inverse_sum) * sloped) * inverse_sum;
  }
};

template <class S>
struct FindDeltas : Operation<false, true>, TargetScores<S> {
  using N = Narrow<S>;
  using V = Wide<S>;
  using Base = TargetScores<S>;
  using Base::heads;
  struct Row {
    V own, shift, inverse_sum;
    TargetSums<V> sums;
  };
  struct Edges {};

  Target<N>* const targets;
  N *const g, *const slopes;  // with `swept`, which takes P, what `edges_tile` needs of each edge
  const typename Base::Column d_attention, d_weight, d_dst;
  const PartialLayout partial;

  FASTGAT_INLINE FindDeltas(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : Base(job, heads, scratch),
        targets(targets_of<S, N>(job, heads.tile.sample, heads.first) + heads.tile.first_row),
        g(static_cast<N*>(scratch.per_edge[1])),
        slopes(static_cast<N*>(scratch.per_edge[2])),
        d_attention(heads.column(job.grads.attention)),
        d_weight(heads.column(job.grads.in.edge_weight)),
        d_dst(heads.scores(job.grads.in.dst)),
        partial(job.partial) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {
        this->own(r), this->of_row(this->shifts, r), this->of_row(this->inverse_sums, r), {V{}, V{}, V{}}};
  }
  FASTGAT_INLINE void prefetch(int64_t source) const { this->prefetch_score(source); }
  template <class P>
  FASTGAT_INLINE Edges begin(Row&, P) const {
    return {};
  }
  template <class P>
  FASTGAT_INLINE void take(Row& row, Edges, P pack, V dot) const {
    const auto [value, slope] = this->score(row.own, pack);
    const V weight = exp(value - row.shift), sloped = weight * slope;
    dot = heads.dropped(d_attention ? dot + heads.get_edges(d_attention, pack) : dot, pack);
    const V softmax = weight * row.inverse_sum;
    if (d_weight) heads.set_edges(d_weight, pack, softmax * dot);
    dot = heads.weighted(dot, pack);
    pack.set(this->swept, softmax), pack.set(g, dot), pack.set(slopes, slope);
    pack.advance(row.sums.g, fma(weight, dot, row.sums.g));
    pack.advance(row.sums.sloped_g, fma(sloped, dot, row.sums.sloped_g));
    pack.advance(row.sums.sloped, row.sums.sloped + sloped);
  }
  FASTGAT_INLINE N end(const Row& row, int64_t r) const {
    const TargetSums<N> sums{narrowed(row.sums.g), narrowed(row.sums.sloped_g), narrowed(row.sums.sloped)};
    if (heads.tile.partial) {
      heads.partial(partial.heads[0]) = sums.g;
      heads.partial(partial.heads[1]) = sums.sloped_g;
      heads.partial(partial.heads[2]) = sums.sloped;
    } else {
      record(row, sums, r);
    }
    return N{};
  }
  FASTGAT_INLINE void record(const Row& row, const TargetSums<N>& sums, int64_t r) const {
    const N inverse_sum = part<0>(row.inverse_sum);
    targets[r] = {part<0>(row.own), part<0>(row.shift), inverse_sum, sums.delta(inverse_sum)};
    if (d_dst) heads.set(d_dst, heads.tile.first_row + r, sums.d_score(inverse_sum));
  }
};

template <class T>
FASTGAT_INLINE auto find_deltas(const Job& job, const Heads<Sum<T>>& heads, const Scratch& scratch) {
  const FindDeltas<Sum<T>> op(job, heads, scratch);
  find_v2_scores<T>(job, heads, scratch, false, op.swept);
  if (!replay(op, job.dots)) sweep<T>(op, {job.grads.out, job.problem.in.value, job.problem.width}, scratch);
  return op;
}

template <class T>
void deltas_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<Sum<T>>(job, tile, false,
                    [&](const auto& heads) FASTGAT_LAMBDA { find_deltas<T>(job, heads, scratch); });
}

// The deltas, and then what needs them edge by edge: the gradients of edge terms and of GATv2's targets.
// A hub's delta must have been found before.
template <class T>
void edges_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  for_heads<S>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const auto op = find_deltas<T>(job, heads, scratch);
    const auto d_bias = heads.column(job.grads.in.edge_bias), d_term = heads.scores(job.grads.in.edge_term);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const Wide<S> delta = for_each_edge(op.targets[r].delta);
      heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
        const Wide<S> d_score = pack.get(op.swept) * (pack.get(op.g) - delta);
        pack.set(op.swept, d_score);
        if (d_bias) heads.set_edges(d_bias, pack, d_score);
        if (d_term) heads.set_edges(d_term, pack, d_score * pack.get(op.slopes));
      });
    }
    find_v2_gradients<T, true>(job, heads, scratch, op.swept);
  });
}

// d_value, and the gradient of the source's score.
template <class S>
struct PassBack : Operation<true, true> {
  using N = Narrow<S>;
  using V = Wide<S>;
  static constexpr bool kIsRare = false;
  struct Row {
    V own, d_own;
  };
  struct Edges {
    V weight, slope, offset;  // offset = P delta
  };

  const Heads<S> heads;
  const Target<N>* const targets;
  N* const swept;  // GATv2's scores, which become their gradients
  const typename Heads<S>::Column src, d_src, d_attention;
  const int64_t partial;

  FASTGAT_INLINE PassBack(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : heads(heads),
        targets(targets_of<S, N>(job, heads.tile.sample, heads.first)),
        swept(static_cast<N*>(scratch.per_edge[0])),
        src(heads.scores(job.problem.in.src)),
        d_src(heads.scores(job.grads.in.src)),
        d_attention(heads.column(job.grads.attention)),
        partial(job.partial.heads[0]) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {heads.is_v2 ? V{} : for_each_edge(heads.get(src, heads.tile.first_row + r)), V{}};
  }
  FASTGAT_INLINE void prefetch(int64_t target) const {
    __builtin_prefetch(&targets[target].score), __builtin_prefetch(&targets[target].delta);
  }
  template <class P>
  FASTGAT_INLINE Edges begin(Row& row, P pack) const {
    using Record = Target<N>;
    const auto target = [&](N Record::* field) FASTGAT_LAMBDA {
      return pack.map([&](int64_t e) FASTGAT_LAMBDA { return targets[heads.tile.neighbor[e]].*field; });
    };
    const auto [value, slope] =
        heads.score(heads.is_v2 ? pack.get(swept) : target(&Record::score) + row.own, pack);
    const V softmax = exp(value - target(&Record::shift)) * target(&Record::inverse_sum);
    return {heads.scaled(softmax, pack), slope, softmax * target(&Record::delta)};
  }
  template <class P>
  FASTGAT_INLINE void take(Row& row, const Edges& edges, P pack, V dot) const {
    if (d_attention) dot += heads.get_edges(d_attention, pack);
    const V d_score = edges.weight * dot - edges.offset;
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
    find_v2_scores<T>(job, heads, scratch, true, op.swept);
    sweep<T>(op, source_operands(job), scratch);
    find_v2_gradients<T, false>(job, heads, scratch, op.swept);
  });
}

// Wide rows cost more to gather twice than their dots cost to keep. For these, a first pass over sources
// finds d_value and every <d_out_i, value_j>, and the two passes above replay them.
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
    const V score = heads.score(target(dst) + own, pack).value;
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

template <class S>
void deltas_merge(const Job& job, const Hub& hub) {
  for_heads<S>(job, Tile{hub.sample, hub.row}, false, [&](const auto& heads) {
    Narrow<S> sums[3];
    for (int part = 0; part < 3; ++part) {
      add_chunks<S>(hub, job.partial.heads[part] + heads.first, kLanes<Narrow<S>>,
                    reinterpret_cast<S*>(sums + part));
    }
    const FindDeltas<S> op(job, heads, Scratch{});
    op.record(op.start(0), {sums[0], sums[1], sums[2]}, 0);
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
