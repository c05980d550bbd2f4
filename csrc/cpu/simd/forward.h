// The output and the attention weights.
#pragma once

#include "common/softmax.h"
#include "cpu/simd/v2.h"

namespace fastgat::cpu::FASTGAT_ISA {

// The scores of a tile of targets. For GATv2, a sweep has left them in `swept`.
template <class S, bool kPlain>
struct TargetScores {
  using V = Narrow<S>;
  using Column = typename Heads<S, kPlain>::Column;
  static constexpr bool kIsPlain = kPlain, kIsRare = false;

  const Heads<S, kPlain> heads;
  const Column src, dst, shifts, inverse_sums;
  V* const swept;

  FASTGAT_INLINE TargetScores(const Job& job, const Heads<S, kPlain>& heads, const Scratch& scratch)
      : heads(heads),
        src(heads.scores(job.problem.in.src)),
        dst(heads.scores(job.problem.in.dst)),
        shifts(heads.stats(job.problem.stats, 0)),
        inverse_sums(heads.stats(job.problem.stats, 1)),
        swept(static_cast<V*>(scratch.per_edge[0])) {}

  FASTGAT_INLINE V of_row(Column column, int64_t r) const {
    return heads.get(column, heads.tile.first_row + r);
  }
  FASTGAT_INLINE V own(int64_t r) const { return heads.is_v2() ? V{} : of_row(dst, r); }
  FASTGAT_INLINE auto score(V own, int64_t e, int64_t id) const {
    return heads.score(heads.is_v2() ? swept[e] : own + heads.get(src, heads.tile.neighbor[e]), id);
  }
};

// sum += exp(score - shift) * value, divided at the end by the sum of these weights.
template <class S, bool kPlain>
struct Attend : Operation<true, false>, TargetScores<S, kPlain> {
  using V = Narrow<S>;
  using Base = TargetScores<S, kPlain>;
  using Base::heads, Base::swept;
  struct Row {
    int64_t r;
    Softmax<V> softmax;
    V shift;
  };
  struct Edge {
    V weight;
  };

  V* const maxima;
  const PartialLayout partial;

  // Leaves the scores in `swept`, and each row's largest in `maxima`.
  FASTGAT_INLINE Attend(const Job& job, const Heads<S, kPlain>& given, const Scratch& scratch)
      : Base(job, given, scratch), maxima(static_cast<V*>(scratch.per_row)), partial(job.partial) {
    const Base scores = *this;
    const Tile tile = heads.tile;
    for (int64_t r = 0; r < tile.rows; ++r) {
      const V own = scores.own(r);
      V max = Softmax<V>::empty().max;
      for (int64_t e = tile.begin(r), end = tile.end(r); e < end; ++e) {
        max = larger(scores.swept[e] = scores.score(own, e, scores.heads.edge_id(r, e)).value, max);
      }
      maxima[r] = max;
    }
  }

  FASTGAT_INLINE Row start(int64_t r) const {
    const Softmax<V> softmax{maxima[r], V{}};
    return {r, softmax, softmax.shift()};
  }
  FASTGAT_INLINE Edge edge(Row& row, int64_t e) const {
    const V weight = exp_nonpositive(swept[e] - row.shift);
    row.softmax.sum += weight;
    return {heads.scaled(weight, heads.edge_id(row.r, e))};
  }
  FASTGAT_INLINE V end(const Row& row, int64_t r) const {
    if (heads.tile.partial) {
      heads.partial(partial.heads[0]) = maxima[r];
      heads.partial(partial.heads[1]) = row.softmax.sum;
      return splat<V>(1);
    }
    const V inverse_sum = row.softmax.inverse_sum();
    if (this->shifts) {
      heads.set(this->shifts, heads.tile.first_row + r, row.shift);
      heads.set(this->inverse_sums, heads.tile.first_row + r, inverse_sum);
    }
    return inverse_sum;
  }
  template <class W>
  FASTGAT_INLINE W finish(Place, W sum, S scale) const {
    return sum * scale;
  }
};

template <class T, bool kPlain>
void forward_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  const Operands x{{}, job.problem.in.value, job.problem.width, job.result, job.partial.value};
  for_heads<S, kPlain>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    find_v2_scores<T>(job, heads, scratch, false, static_cast<Narrow<S>*>(scratch.per_edge[0]));
    sweep<T>(Attend<S, kPlain>(job, heads, scratch), x, scratch);
  });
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
    const int64_t max = job.partial.heads[0] + head, sum = job.partial.heads[1] + head;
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
  for_heads<S, false>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const TargetScores<S, false> scores(job, heads, scratch);
    find_v2_scores<T>(job, heads, scratch, false, scores.swept);
    const auto attention = heads.column(job.result);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const V own = scores.own(r), shift = scores.of_row(scores.shifts, r);
      const V inverse_sum = scores.of_row(scores.inverse_sums, r);
      for (int64_t e = tile.begin(r); e < tile.end(r); ++e) {
        const int64_t id = heads.edge_id(r, e);
        const V weight = exp_nonpositive(scores.score(own, e, id).value - shift) * inverse_sum;
        heads.set(attention, id, heads.scaled(weight, id));
      }
    }
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
