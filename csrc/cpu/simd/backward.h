// Gradients, in a pass over targets and one over sources, so that each row has one writer. With P the
// recomputed softmax and k the product of dropout's factor and edge_weight:
//
//   g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
//   d_e_ij = P_ij (g_ij - delta_i)                       d_value_j = sum_i P_ij k_ij d_out_i
#pragma once

#include "cpu/simd/forward.h"

namespace fastgat::cpu::FASTGAT_ISA {

// All that a source needs of a target. Where the g of a row are alike, or one edge has most of the weight,
// g - delta is as small as delta's rounding. So `rest` holds what that rounding lost.
template <class V>
struct Target {
  V score, shift, inverse_sum, delta, rest;
};
static_assert(sizeof(Target<float>) == kTargetFields * sizeof(float));

// The records of one sample and vector of heads, one for each target.
template <class S, class N>
FASTGAT_INLINE Target<N>* targets_of(const Job& job, int64_t sample, int64_t first_head) {
  const int64_t block = (sample * job.pitch + first_head) / kLanes<Narrow<S>>;
  return static_cast<Target<N>*>(job.targets) + block * job.problem.by_dst.count;
}

// Sums over some of a target's edges, with g measured from a `centre` near its mean.
template <class V>
struct TargetSums {
  V centre;
  V mass, sloped_mass;  // of P, and of slope P
  V g, sloped_g;        // of the same times g - centre

  FASTGAT_INLINE void add(const TargetSums& other) {
    const V gap = other.centre - centre;
    mass += other.mass, sloped_mass += other.sloped_mass;
    g += fma(other.mass, gap, other.g), sloped_g += fma(other.sloped_mass, gap, other.sloped_g);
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
    V mass, g;  // the sums of P and of P g
  };
  struct Edges {};

  Target<N>* const targets;
  N *const g, *const slopes;  // with `swept`, which takes P, what is kept of each edge
  const typename Base::Column d_attention, d_weight, d_dst;
  const int64_t partial, pitch;  // of a chunk's `TargetSums`

  FASTGAT_INLINE FindDeltas(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : Base(job, heads, scratch),
        targets(targets_of<S, N>(job, heads.tile.sample, heads.first) + heads.tile.first_row),
        g(static_cast<N*>(scratch.per_edge[1])),
        slopes(static_cast<N*>(scratch.per_edge[2])),
        d_attention(heads.column(job.grads.attention)),
        d_weight(heads.column(job.grads.in.edge_weight)),
        d_dst(heads.scores(job.grads.in.dst)),
        partial(job.partial.heads[0]),
        pitch(job.pitch) {}

  FASTGAT_INLINE Row start(int64_t r) const {
    return {this->own(r), this->of_row(this->shifts, r), this->of_row(this->inverse_sums, r), V{}, V{}};
  }
  FASTGAT_INLINE void prefetch(int64_t source) const { this->prefetch_score(source); }
  template <class P>
  FASTGAT_INLINE Edges begin(Row&, P) const {
    return {};
  }
  template <class P>
  FASTGAT_INLINE void take(Row& row, Edges, P pack, V dot) const {
    const auto [value, slope] = this->score(row.own, pack);
    const V softmax = exp(value - row.shift) * row.inverse_sum, kept = heads.dropped(splat<V>(1), pack);
    if (d_attention) dot += heads.get_edges(d_attention, pack);
    if (d_weight) heads.set_edges(d_weight, pack, softmax * (dot * kept));
    dot *= heads.weighted(kept, pack);  // to the same bits as in `PassBack`
    pack.set(this->swept, softmax), pack.set(g, dot), pack.set(slopes, slope);
    pack.advance(row.mass, row.mass + softmax);
    pack.advance(row.g, fma(softmax, dot, row.g));
  }
  FASTGAT_INLINE N end(const Row& row, int64_t r) const {
    const N mass = narrowed(row.mass);
    const N centre = heads.tile.partial ? ratio(narrowed(row.g), mass) : narrowed(row.g);
    V sloped_mass{}, rest{}, sloped_rest{};
    heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
      const V softmax = pack.get(this->swept), gap = pack.get(g) - for_each_edge(centre);
      pack.advance(rest, fma(softmax, gap, rest));
      if (!d_dst) return;
      const V sloped = softmax * pack.get(slopes);
      pack.advance(sloped_mass, sloped_mass + sloped),
          pack.advance(sloped_rest, fma(sloped, gap, sloped_rest));
    });
    const TargetSums<N> sums{centre, mass, narrowed(sloped_mass), narrowed(rest), narrowed(sloped_rest)};
    if (heads.tile.partial) {
      const N fields[] = {sums.centre, sums.mass, sums.sloped_mass, sums.g, sums.sloped_g};
      unroll<5>([&](auto i) FASTGAT_LAMBDA { heads.partial(partial + i * pitch) = fields[i]; });
    } else {
      record(row, sums, r);
    }
    return N{};
  }
  // Also writes GAT's d_score_dst = sum_j slope P (g - delta).
  FASTGAT_INLINE void record(const Row& row, const TargetSums<N>& sums, int64_t r) const {
    const N rest = ratio(sums.g, sums.mass);
    targets[r] = {part<0>(row.own), part<0>(row.shift), part<0>(row.inverse_sum), sums.centre, rest};
    if (d_dst) heads.set(d_dst, heads.tile.first_row + r, sums.sloped_g - rest * sums.sloped_mass);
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
      const Wide<S> delta = for_each_edge(op.targets[r].delta), rest = for_each_edge(op.targets[r].rest);
      heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
        const Wide<S> d_score = pack.get(op.swept) * (pack.get(op.g) - delta - rest);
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
    const auto [value, slope] =
        heads.score(heads.is_v2 ? pack.get(swept) : target(&Record::score, pack) + row.own, pack);
    const V softmax = exp(value - target(&Record::shift, pack)) * target(&Record::inverse_sum, pack);
    const V factor = heads.scaled(splat<V>(1), pack);
    return {softmax * factor, softmax, factor, slope};
  }
  template <class P>
  FASTGAT_INLINE void take(Row& row, const Edges& edges, P pack, V dot) const {
    if (d_attention) dot += heads.get_edges(d_attention, pack);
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
    using N = Narrow<S>;
    const auto chunk = [&](int64_t c) {
      const S* at = static_cast<const S*>(hub.partials) + c * hub.stride + heads.first;
      const auto field = [&](int i) { return load<N>(at + job.partial.heads[i]); };
      return TargetSums<N>{field(0), field(1), field(2), field(3), field(4)};
    };
    TargetSums<N> sums{};
    for (int64_t c = 0; c < hub.chunks; ++c) sums.centre += chunk(c).mass * chunk(c).centre;
    for (int64_t c = 0; c < hub.chunks; ++c) sums.add(chunk(c));
    const FindDeltas<S> op(job, heads, Scratch{});
    op.record(op.start(0), sums, 0);
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
