// Backward's pass over targets. backward.h states the formulas.
#pragma once

#include "cpu/simd/sparse/forward.h"
#include "cpu/simd/sparse/kept_edges.h"

namespace fastgat::cpu::FASTGAT_ISA {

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

// Takes <d_out_i, value_j> of each edge, and leaves each target's record.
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
  N *const g, *const slopes;  // for each edge of the tile, beside its P in `swept`
  const typename Base::Column d_attention, d_weight, d_dst;
  const bool has_attr;           // if so, `g` starts as <d_sums, edge_attr>
  const int64_t partial, pitch;  // of a chunk's `TargetSums`

  FASTGAT_INLINE FindDeltas(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : Base(job, heads, scratch),
        targets(targets_of<S, N>(job, heads.tile.sample, heads.first) + heads.tile.first_row),
        g(static_cast<N*>(scratch.g)),
        slopes(static_cast<N*>(scratch.slopes)),
        d_attention(heads.column(job.grads.attention)),
        d_weight(heads.column(job.grads.in.edge_weight)),
        d_dst(heads.scores(job.grads.in.dst)),
        has_attr(job.problem.projected.features),
        partial(job.partial.target_sums),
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
    if (seldom(has_attr)) dot += pack.get(g);
    if (seldom(d_attention)) dot += heads.get_edges(d_attention, pack);
    if (seldom(d_weight)) heads.set_edges(d_weight, pack, softmax * (dot * kept));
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
      unroll<kTargetFields>([&](auto i) FASTGAT_LAMBDA { heads.partial(partial + i * pitch) = fields[i]; });
    } else {
      record(row, sums, r);
    }
    return N{};
  }
  // For a score without channels, this also writes d_dst = sum_j slope P (g - delta).
  FASTGAT_INLINE void record(const Row& row, const TargetSums<N>& sums, int64_t r) const {
    const N rest = ratio(sums.g, sums.mass);
    targets[r] = {part<0>(row.own), part<0>(row.shift), part<0>(row.inverse_sum), sums.centre, rest};
    if (d_dst) heads.set(d_dst, heads.tile.first_row + r, sums.sloped_g - rest * sums.sloped_mass);
  }
};

template <class T>
FASTGAT_INLINE auto find_deltas(const Job& job, const Heads<Sum<T>>& heads, const Scratch& scratch) {
  const FindDeltas<Sum<T>> op(job, heads, scratch);
  find_scores(job, heads, scratch, false);
  if (op.has_attr) EdgeAttr<Sum<T>>::dots(job, heads, false, job.problem.projected.d_sums, nullptr, op.g);
  if (!replay(op, job.dots)) sweep<T>(op, {job.grads.out, job.problem.in.value, job.problem.width}, scratch);
  return op;
}

template <class T>
void deltas_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<Sum<T>>(job, tile, false,
                    [&](const auto& heads) FASTGAT_LAMBDA { find_deltas<T>(job, heads, scratch); });
}

// The deltas, and then what needs them edge by edge: the gradients of edge terms and of the targets'
// channels. A hub's delta must have been found before.
template <class T>
void edges_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  for_heads<S>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const auto op = find_deltas<T>(job, heads, scratch);
    const auto d_bias = heads.column(job.grads.in.edge_bias), d_term = heads.scores(job.grads.in.edge_term);
    const KeptEdges<S> kept(job, heads);
    const bool has_d_attr = op.has_attr && job.grads.in.edge_attr;
    Narrow<S>*d_scores = op.swept, *weights = op.g;  // what the loop leaves in the places of P and g
    for (int64_t r = 0; r < tile.rows; ++r) {
      const Wide<S> delta = for_each_edge(op.targets[r].delta), rest = for_each_edge(op.targets[r].rest);
      heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
        const Wide<S> softmax = pack.get(op.swept), d_score = softmax * (pack.get(op.g) - delta - rest);
        pack.set(d_scores, d_score);
        if (has_d_attr || kept.weights) {
          const Wide<S> weight = softmax * heads.scaled(splat<Wide<S>>(1), pack);  // as in `PassBack`
          pack.set(weights, weight);
          if (kept.weights) kept.keep(heads, pack, weight, d_score);
        }
        if (seldom(d_bias)) heads.set_edges(d_bias, pack, d_score);
        if (seldom(d_term)) heads.set_edges(d_term, pack, d_score * pack.get(op.slopes));
      });
    }
    find_channel_gradients(job, heads, scratch, false);
    if (op.has_attr) EdgeAttr<S>::sums(job, heads, d_scores, nullptr, job.problem.projected.d_query);
    if (has_d_attr) EdgeAttr<S>::gradient(job, heads, d_scores, weights);
  });
}

template <class S>
void deltas_merge(const Job& job, const Hub& hub) {
  for_heads<S>(job, Tile{hub.sample, hub.row}, false, [&](const auto& heads) {
    using N = Narrow<S>;
    const auto chunk = [&](int64_t c) {
      const S* at = static_cast<const S*>(hub.partials) + c * hub.stride + heads.first;
      const auto field = [&](int i) { return load<N>(at + job.partial.target_sums + i * job.pitch); };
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
