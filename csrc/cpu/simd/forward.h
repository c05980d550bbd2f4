// The output and the attention weights.
#pragma once

#include "common/softmax.h"
#include "cpu/simd/heads.h"

namespace fastgat::cpu::FASTGAT_ISA {

// The scores of a tile of targets, row by row. For GATv2, a sweep has left them in `swept`.
template <class H>
struct TargetScores {
  using V = typename H::V;
  const H& heads;
  const int32_t* neighbor;
  typename H::Column src, dst;
  typename H::Padded swept;

  FASTGAT_INLINE TargetScores(const H& heads, const Problem& p, const Tile& tile, void* swept)
      : heads(heads),
        neighbor(tile.neighbor),
        src(heads.scores(p.in.src)),
        dst(heads.scores(p.in.dst)),
        swept(heads.padded(swept)) {}

  FASTGAT_INLINE V own(int64_t row) const { return heads.is_v2() ? V{} : dst[row]; }
  FASTGAT_INLINE auto operator()(V own, int64_t e, int64_t id) const {
    return heads.score(heads.is_v2() ? swept[e] : own + src[neighbor[e]], id);
  }
};

template <class T, bool kPlain>
void forward_tile(const Job& job, const Tile& shared_tile, const Scratch& scratch) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Tile tile = shared_tile;
  const Problem& p = job.problem;
  S* all_weights = static_cast<S*>(scratch.per_edge[0]);
  if (!kPlain && p.is_v2()) sweep_v2_scores<T>(job, tile, scratch, false, all_weights);

  for_heads<S, kPlain>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const TargetScores score(heads, p, tile, all_weights);
    const auto weights = heads.padded(all_weights), scales = heads.padded(scratch.per_row);
    const auto shifts = heads.stats(p.stats, 0), inverse_sums = heads.stats(p.stats, 1);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const int64_t row = tile.first_row + r, begin = tile.begin(r), end = tile.end(r);
      const V own = score.own(row);
      auto softmax = Softmax<V>::empty();
      for (int64_t e = begin; e < end; ++e) {
        softmax.raise_max(weights[e] = score(own, e, heads.edge_id(row, e)).value);
      }
      const V shift = softmax.shift();
      for (int64_t e = begin; e < end; ++e) {
        const V weight = exp_nonpositive(weights[e] - shift);
        softmax.sum += weight;
        weights[e] = heads.scaled(weight, heads.edge_id(row, e));
      }
      if (tile.partial) {
        heads.partial(job.partial.max) = softmax.max;
        heads.partial(job.partial.sum) = softmax.sum;
        scales[r] = splat<V>(1);
        continue;
      }
      scales[r] = softmax.inverse_sum();
      if (shifts) shifts.set(row, shift), inverse_sums.set(row, scales[r]);
    }
  });

  const Operands<T> x{{}, p.in.value, p.width, all_weights, nullptr, job.result, job.partial.value};
  sweep(job, tile, scratch, x, ScaledSum<S>{{}, static_cast<S*>(scratch.per_row), job.pitch});
}

// to[0:count] = scale * the sum over a hub's chunks of factor(chunk) * partial[offset:offset + count].
template <class S, class T, class Factor>
void merge_chunks(const Hub& hub, int64_t offset, int64_t count, T* to, S scale, Factor factor) {
  using V = Narrow<S>;
  for (int64_t column = 0; column < count; column += kLanes<V>) {
    const int64_t lanes = count - column < kLanes<V> ? count - column : kLanes<V>;
    V sum{};
    for (int64_t c = 0; c < hub.chunks; ++c) {
      const S* partial = static_cast<const S*>(hub.partials) + c * hub.stride;
      sum += load_first<V>(partial + offset + column, lanes) * factor(partial);
    }
    store_first(to + column, sum * scale, lanes);
  }
}

template <class T>
void forward_merge(const Job& job, const Hub& hub) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  S* partials = static_cast<S*>(hub.partials);
  for (int64_t head = 0; head < p.heads; ++head) {
    const int64_t max = job.partial.max + head, sum = job.partial.sum + head;
    auto softmax = Softmax<S>::empty();
    for (int64_t c = 0; c < hub.chunks; ++c) softmax.raise_max(partials[c * hub.stride + max]);
    for (int64_t c = 0; c < hub.chunks; ++c) {
      S* partial = partials + c * hub.stride;
      partial[max] = std::exp(partial[max] - softmax.shift());  // now the chunk's factor
      softmax.sum += partial[max] * partial[sum];
    }
    if (p.stats) {
      S* stats = p.stats.row<S>(hub.sample, hub.row) + head;
      stats[0] = softmax.shift();
      stats[p.stats.head_stride] = softmax.inverse_sum();
    }
    T* out = job.result.row<T>(hub.sample, hub.row) + head * p.width;
    merge_chunks(hub, job.partial.value + head * p.width, p.width, out, softmax.inverse_sum(),
                 [&](const S* partial) { return partial[max]; });
  }
}

template <class T>
void weights_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Problem& p = job.problem;
  if (p.is_v2()) sweep_v2_scores<T>(job, tile, scratch, false, static_cast<S*>(scratch.per_edge[0]));

  for_heads<S, false>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const TargetScores score(heads, p, tile, scratch.per_edge[0]);
    const auto attention = heads.column(job.result);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const int64_t row = tile.first_row + r;
      const V own = score.own(row);
      const V shift = heads.stats(p.stats, 0)[row], inverse_sum = heads.stats(p.stats, 1)[row];
      for (int64_t e = tile.begin(r); e < tile.end(r); ++e) {
        const int64_t id = heads.edge_id(row, e);
        attention.set(id, heads.scaled(exp_nonpositive(score(own, e, id).value - shift) * inverse_sum, id));
      }
    }
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
