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
template <class S>
FASTGAT_INLINE Target<Narrow<S>>* targets_of(const Job& job, int64_t sample, int64_t first_head) {
  const int64_t block = (sample * job.pitch + first_head) / kLanes<Narrow<S>>;
  return static_cast<Target<Narrow<S>>*>(job.targets) + block * job.problem.by_dst.count;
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

template <class S, bool kPlain>
struct FindDeltas : Operation<false, true>, TargetScores<S, kPlain> {
  using V = Narrow<S>;
  using Base = TargetScores<S, kPlain>;
  using Base::heads;
  struct Row {
    int64_t r;
    V own, shift;
    TargetSums<V> sums;
  };
  struct Edge {};

  Target<V>* const targets;
  V *const g, *const slopes;  // with `swept`, which takes P, what `edges_tile` needs of each edge
  const typename Base::Column d_attention, d_weight, d_dst;
  const PartialLayout partial;

  FASTGAT_INLINE FindDeltas(const Job& job, const Heads<S, kPlain>& heads, const Scratch& scratch)
      : Base(job, heads, scratch),
        targets(targets_of<S>(job, heads.tile.sample, heads.first) + heads.tile.first_row),
        g(static_cast<V*>(scratch.per_edge[1])),
        slopes(static_cast<V*>(scratch.per_edge[2])),
        d_attention(heads.column(job.grads.attention)),
        d_weight(heads.column(job.grads.in.edge_weight)),
        d_dst(heads.scores(job.grads.in.dst)),
        partial(job.partial) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {r, this->own(r), this->of_row(this->shifts, r), {V{}, V{}, V{}}};
  }
  FASTGAT_INLINE void prefetch(int64_t source) const {
    if (kPlain) __builtin_prefetch(this->src.data + source * this->src.stride);
  }
  FASTGAT_INLINE Edge edge(Row&, int64_t) const { return {}; }
  FASTGAT_INLINE void take(Row& row, Edge, int64_t e, V dot) const {
    const int64_t id = heads.edge_id(row.r, e);
    const auto [value, slope] = this->score(row.own, e, id);
    const V weight = exp_nonpositive(value - row.shift), sloped = weight * slope;
    dot = heads.dropped(!kPlain && d_attention ? dot + heads.get(d_attention, id) : dot, id);
    if constexpr (!kPlain) {
      const V softmax = weight * this->of_row(this->inverse_sums, row.r);
      if (d_weight) heads.set(d_weight, id, softmax * dot);
      dot = heads.weighted(dot, id);
      this->swept[e] = softmax, g[e] = dot, slopes[e] = slope;
    }
    row.sums = {fma(weight, dot, row.sums.g), fma(sloped, dot, row.sums.sloped_g), row.sums.sloped + sloped};
  }
  FASTGAT_INLINE V end(const Row& row, int64_t r) const {
    if (heads.tile.partial) {
      heads.partial(partial.heads[0]) = row.sums.g;
      heads.partial(partial.heads[1]) = row.sums.sloped_g;
      heads.partial(partial.heads[2]) = row.sums.sloped;
    } else {
      record(row.sums, r);
    }
    return V{};
  }
  FASTGAT_INLINE void record(const TargetSums<V>& sums, int64_t r) const {
    const V inverse_sum = this->of_row(this->inverse_sums, r);
    targets[r] = {this->own(r), this->of_row(this->shifts, r), inverse_sum, sums.delta(inverse_sum)};
    if (d_dst) heads.set(d_dst, heads.tile.first_row + r, sums.d_score(inverse_sum));
  }
};

template <class T, bool kPlain>
FASTGAT_INLINE auto find_deltas(const Job& job, const Heads<Sum<T>, kPlain>& heads, const Scratch& scratch) {
  const FindDeltas<Sum<T>, kPlain> op(job, heads, scratch);
  find_v2_scores<T>(job, heads, scratch, false, op.swept);
  sweep<T>(op, {job.grads.out, job.problem.in.value, job.problem.width}, scratch);
  return op;
}

template <class T, bool kPlain>
void deltas_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<Sum<T>, kPlain>(job, tile, false,
                            [&](const auto& heads) FASTGAT_LAMBDA { find_deltas<T>(job, heads, scratch); });
}

// The deltas, and then what needs them edge by edge: the gradients of edge terms and of GATv2's targets.
// A hub's delta must have been found before.
template <class T>
void edges_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  for_heads<S, false>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const auto op = find_deltas<T>(job, heads, scratch);
    const auto d_bias = heads.column(job.grads.in.edge_bias), d_term = heads.scores(job.grads.in.edge_term);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const Narrow<S> delta = op.targets[r].delta;
      for (int64_t e = tile.begin(r), end = tile.end(r); e < end; ++e) {
        const Narrow<S> d_score = op.swept[e] *= op.g[e] - delta;
        if (d_bias) heads.set(d_bias, heads.edge_id(r, e), d_score);
        if (d_term) heads.set(d_term, heads.edge_id(r, e), d_score * op.slopes[e]);
      }
    }
    find_v2_gradients<T, true>(job, heads, scratch, op.swept);
  });
}

// d_value, and the gradient of the source's score.
template <class S, bool kPlain>
struct PassBack : Operation<true, true> {
  using V = Narrow<S>;
  static constexpr bool kIsPlain = kPlain, kIsRare = false;
  struct Row {
    int64_t r;
    V own, d_own;
  };
  struct Edge {
    V weight, slope, offset;  // offset = P delta
  };

  const Heads<S, kPlain> heads;
  const Target<V>* const targets;
  V* const swept;  // GATv2's scores, which become their gradients
  const typename Heads<S, kPlain>::Column src, d_src, d_attention;
  const int64_t partial;

  FASTGAT_INLINE PassBack(const Job& job, const Heads<S, kPlain>& heads, const Scratch& scratch)
      : heads(heads),
        targets(targets_of<S>(job, heads.tile.sample, heads.first)),
        swept(static_cast<V*>(scratch.per_edge[0])),
        src(heads.scores(job.problem.in.src)),
        d_src(heads.scores(job.grads.in.src)),
        d_attention(heads.column(job.grads.attention)),
        partial(job.partial.heads[0]) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {r, heads.is_v2() ? V{} : heads.get(src, heads.tile.first_row + r), V{}};
  }
  FASTGAT_INLINE void prefetch(int64_t target) const {
    __builtin_prefetch(&targets[target].score), __builtin_prefetch(&targets[target].delta);
  }
  FASTGAT_INLINE Edge edge(Row& row, int64_t e) const {
    const int64_t id = heads.edge_id(row.r, e);
    const Target<V>& target = targets[heads.tile.neighbor[e]];
    const auto [value, slope] = heads.score(heads.is_v2() ? swept[e] : target.score + row.own, id);
    const V softmax = exp_nonpositive(value - target.shift) * target.inverse_sum;
    return {heads.scaled(softmax, id), slope, softmax * target.delta};
  }
  FASTGAT_INLINE void take(Row& row, const Edge& edge, int64_t e, V dot) const {
    if (!kPlain && d_attention) dot += heads.get(d_attention, heads.edge_id(row.r, e));
    const V d_score = edge.weight * dot - edge.offset;
    row.d_own = fma(d_score, edge.slope, row.d_own);
    if constexpr (!kPlain) swept[e] = d_score;
  }
  FASTGAT_INLINE V end(const Row& row, int64_t r) const {
    if (heads.tile.partial) {
      heads.partial(partial) = row.d_own;
    } else if (d_src) {
      heads.set(d_src, heads.tile.first_row + r, row.d_own);
    }
    return V{};
  }
};

template <class T, bool kPlain>
void sources_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  const Operands x{p.in.value, job.grads.out, p.width, job.grads.in.value, job.partial.value};
  for_heads<S, kPlain>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    const PassBack<S, kPlain> op(job, heads, scratch);
    find_v2_scores<T>(job, heads, scratch, true, op.swept);
    sweep<T>(op, x, scratch);
    if constexpr (!kPlain) find_v2_gradients<T, false>(job, heads, scratch, op.swept);
  });
}

template <class S, class T>
void add_chunks(const Hub& hub, int64_t offset, int64_t count, T* to) {
  merge_chunks(hub, offset, count, to, S(1), [](const S*) { return S(1); });
}

template <class S>
void deltas_merge(const Job& job, const Hub& hub) {
  using V = Narrow<S>;
  for_heads<S, false>(job, Tile{hub.sample, hub.row}, false, [&](const auto& heads) {
    V sums[3];
    for (int part = 0; part < 3; ++part) {
      add_chunks<S>(hub, job.partial.heads[part] + heads.first, kLanes<V>, reinterpret_cast<S*>(sums + part));
    }
    FindDeltas<S, false>(job, heads, Scratch{}).record({sums[0], sums[1], sums[2]}, 0);
  });
}

template <class T, bool kSources>
void gradients_merge(const Job& job, const Hub& hub) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  const View& own = kSources ? job.grads.in.src : job.grads.in.dst;
  if (kSources) {
    add_chunks<S>(hub, job.partial.value, p.heads * p.width, job.grads.in.value.row<T>(hub.sample, hub.row));
  }
  if (p.is_v2()) {
    add_chunks<S>(hub, job.partial.features, p.heads * p.channels, own.row<T>(hub.sample, hub.row));
  } else if (kSources) {
    add_chunks<S>(hub, job.partial.heads[0], p.heads, own.row<S>(hub.sample, hub.row));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
