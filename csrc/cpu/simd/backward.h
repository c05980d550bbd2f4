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
FASTGAT_INLINE Target<Narrow<S>>* targets_of(const Job& job, int64_t sample, int64_t block) {
  const int64_t blocks = job.pitch / kLanes<Narrow<S>>;
  return static_cast<Target<Narrow<S>>*>(job.targets) + (sample * blocks + block) * job.problem.by_dst.count;
}

// With kDeltaOnly, a hub's chunk stops at its share of delta.
template <class T, bool kPlain, bool kDeltaOnly>
void targets_tile(const Job& job, const Tile& shared_tile, const Scratch& scratch) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Tile tile = shared_tile;
  const Problem& p = job.problem;
  const Gradients& d = job.grads;
  S *all_scores = static_cast<S*>(scratch.per_edge[0]), *all_dots = static_cast<S*>(scratch.per_edge[1]);
  if (!kPlain && p.is_v2()) sweep_v2_scores<T>(job, tile, scratch, false, all_scores);
  sweep(job, tile, scratch, Operands<T>{d.out, p.in.value, p.width, nullptr, all_dots},
        Linear<false, true>{});

  int64_t block = 0;
  for_heads<S, kPlain>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const TargetScores score(heads, p, tile, all_scores);
    const auto softmax = heads.padded(all_scores), g = heads.padded(all_dots);
    const auto slopes = heads.padded(scratch.per_edge[2]);
    const auto shifts = heads.stats(p.stats, 0), inverse_sums = heads.stats(p.stats, 1);
    const auto d_attention = heads.column(d.attention), d_weight = heads.column(d.in.edge_weight);
    const auto d_bias = heads.column(d.in.edge_bias), d_term = heads.scores(d.in.edge_term);
    const auto d_dst = heads.scores(d.in.dst);
    Target<V>* targets = targets_of<S>(job, tile.sample, block++);

    for (int64_t r = 0; r < tile.rows; ++r) {
      const int64_t row = tile.first_row + r, begin = tile.begin(r), end = tile.end(r);
      const V own = score.own(row), shift = shifts[row], inverse_sum = inverse_sums[row];
      V delta{};
      for (int64_t e = begin; e < end; ++e) {
        const int64_t id = heads.edge_id(row, e);
        const auto [value, slope] = score(own, e, id);
        const V weight = exp_nonpositive(value - shift) * inverse_sum;
        const V dot = heads.dropped(d_attention ? g[e] + d_attention[id] : g[e], id);
        if (!kPlain && !kDeltaOnly && d_weight) d_weight.set(id, weight * dot);
        softmax[e] = weight, slopes[e] = slope, g[e] = heads.weighted(dot, id);
        delta = fma(weight, g[e], delta);
      }
      if constexpr (kDeltaOnly) {
        heads.partial(job.partial.sum) = delta;
        if (tile.ptr[0] == p.by_dst.ptr[row]) targets[row] = {own, shift, inverse_sum, V{}};
        continue;
      }
      if (tile.partial) {
        delta = targets[row].delta;
      } else {
        targets[row] = {own, shift, inverse_sum, delta};
      }

      V d_own{};
      for (int64_t e = begin; e < end; ++e) {
        const V d_score = softmax[e] * (g[e] - delta), d_z = d_score * slopes[e];
        d_own += d_z;
        if constexpr (!kPlain) {
          softmax[e] = d_score;
          if (d_bias) d_bias.set(heads.edge_id(row, e), d_score);
          if (d_term) d_term.set(heads.edge_id(row, e), d_z);
        }
      }
      if (tile.partial) {
        heads.partial(job.partial.sum) = d_own;
      } else if (d_dst) {
        d_dst.set(row, d_own);
      }
    }
  });

  if (!kPlain && !kDeltaOnly && p.is_v2()) sweep_v2_gradients<T, true>(job, tile, scratch, all_scores);
}

template <class T, bool kPlain>
void sources_tile(const Job& job, const Tile& shared_tile, const Scratch& scratch) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Tile tile = shared_tile;
  const Problem& p = job.problem;
  const Gradients& d = job.grads;
  S *all_weights = static_cast<S*>(scratch.per_edge[0]), *all_dots = static_cast<S*>(scratch.per_edge[1]);
  if (!kPlain && p.is_v2()) sweep_v2_scores<T>(job, tile, scratch, true, all_weights);

  int64_t block = 0;
  for_heads<S, kPlain>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    const auto src = heads.scores(p.in.src);
    const auto weights = heads.padded(all_weights), slopes = heads.padded(scratch.per_edge[2]);
    const auto offsets = heads.padded(scratch.per_edge[3]);  // P * delta
    const Target<V>* targets = targets_of<S>(job, tile.sample, block++);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const int64_t row = tile.first_row + r, end = tile.end(r);
      const V own = heads.is_v2() ? V{} : src[row];
      for (int64_t e = tile.begin(r); e < end; ++e) {
        if (e + kPrefetchEdges < tile.edges_left) {
          const Target<V>* ahead = targets + tile.neighbor[e + kPrefetchEdges];
          __builtin_prefetch(&ahead->score), __builtin_prefetch(&ahead->delta);
        }
        const int64_t id = heads.edge_id(row, e);
        const Target<V>& target = targets[tile.neighbor[e]];
        const auto [value, slope] = heads.score(heads.is_v2() ? weights[e] : target.score + own, id);
        const V weight = exp_nonpositive(value - target.shift) * target.inverse_sum;
        weights[e] = heads.scaled(weight, id), slopes[e] = slope, offsets[e] = weight * target.delta;
      }
    }
  });

  const Operands<T> x{p.in.value, d.out, p.width, all_weights, all_dots, d.in.value, job.partial.value};
  sweep(job, tile, scratch, x, Linear<true, true>{});

  for_heads<S, kPlain>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    const auto weights = heads.padded(all_weights), dots = heads.padded(all_dots);
    const auto slopes = heads.padded(scratch.per_edge[2]), offsets = heads.padded(scratch.per_edge[3]);
    const auto d_attention = heads.column(d.attention), d_src = heads.scores(d.in.src);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const int64_t row = tile.first_row + r, end = tile.end(r);
      V d_own{};
      for (int64_t e = tile.begin(r); e < end; ++e) {
        const V dot = d_attention ? dots[e] + d_attention[heads.edge_id(row, e)] : dots[e];
        const V d_score = weights[e] * dot - offsets[e];
        d_own += d_score * slopes[e];
        if constexpr (!kPlain) dots[e] = d_score;
      }
      if (tile.partial) {
        heads.partial(job.partial.sum) = d_own;
      } else if (d_src) {
        d_src.set(row, d_own);
      }
    }
  });

  if (!kPlain && p.is_v2()) sweep_v2_gradients<T, false>(job, tile, scratch, all_dots);
}

template <class S, class T>
void add_chunks(const Hub& hub, int64_t offset, int64_t count, T* to) {
  merge_chunks(hub, offset, count, to, S(1), [](const S*) { return S(1); });
}

template <class S>
void deltas_merge(const Job& job, const Hub& hub) {
  constexpr int kBlock = kLanes<Narrow<S>>;
  for (int64_t block = 0; block < job.pitch / kBlock; ++block) {
    S* delta = reinterpret_cast<S*>(&targets_of<S>(job, hub.sample, block)[hub.row].delta);
    add_chunks<S>(hub, job.partial.sum + block * kBlock, kBlock, delta);
  }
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
  } else {
    add_chunks<S>(hub, job.partial.sum, p.heads, own.row<S>(hub.sample, hub.row));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
