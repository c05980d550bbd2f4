// The output and the attention weights.
#pragma once

#include "cpu/simd/sparse/channels.h"
#include "cpu/simd/sparse/merge.h"
#include "cpu/simd/sparse/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

// The scores of a tile of targets. If they have channels, `find_scores` has left them in `swept`.
template <class S>
struct TargetScores {
  using N = Narrow<S>;
  using V = Wide<S>;
  using Column = typename Heads<S>::Column;
  static constexpr bool kIsRare = false;

  const Heads<S> heads;
  const Column src, dst, shifts, inverse_sums;
  N* const swept;

  FASTGAT_INLINE TargetScores(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : heads(heads),
        src(heads.scores(job.problem.in.src)),
        dst(heads.scores(job.problem.in.dst)),
        shifts(heads.stats(job.problem.stats, 0)),
        inverse_sums(heads.stats(job.problem.stats, 1)),
        swept(static_cast<N*>(scratch.weights)) {}

  FASTGAT_INLINE V of_row(Column column, int64_t r) const {
    return for_each_edge(heads.get(column, heads.tile.first_row + r));
  }
  FASTGAT_INLINE V own(int64_t r) const { return heads.has_channels ? V{} : of_row(dst, r); }
  FASTGAT_INLINE void prefetch_score(int64_t source) const {
    if (!heads.has_channels) __builtin_prefetch(src.data + source * src.stride);
  }
  template <class P>
  FASTGAT_INLINE auto score(V own, P pack) const {
    const auto other = [&](int64_t e) FASTGAT_LAMBDA { return heads.get(src, heads.tile.neighbor[e]); };
    return heads.score(
        pack, swept, [&]() FASTGAT_LAMBDA { return own; }, [&]() FASTGAT_LAMBDA { return pack.map(other); });
  }
};

// sum += exp(score - shift) * value, divided at the end by the sum of these weights.
template <class S>
struct Attend : Operation<true, false>, TargetScores<S> {
  using N = Narrow<S>;
  using V = Wide<S>;
  using Base = TargetScores<S>;
  using Base::heads, Base::swept;
  struct Row {
    V shift, sum;
  };
  struct Edges {
    V weight;
  };

  N* const maxima;
  N* const scales;  // null, unless edge_attr's sums need each row's factor, and the weights in `swept`
  const PartialLayout partial;

  // Leaves the scores in `swept`, and each row's largest in `maxima`.
  FASTGAT_INLINE Attend(const Job& job, const Heads<S>& given, const Scratch& scratch)
      : Base(job, given, scratch),
        maxima(static_cast<N*>(scratch.shifts)),
        scales(job.problem.projected.sums ? static_cast<N*>(scratch.inverse_sums) : nullptr),
        partial(job.partial) {
    const Base scores = *this;
    const Tile tile = heads.tile;
    const int32_t* upcoming = tile.upcoming(kMaxPrefetchEdges);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const V own = scores.own(r);
      V max = Softmax<V>::empty().max;
      scores.heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
        for_edges(pack, [&](int64_t e) FASTGAT_LAMBDA { scores.prefetch_score(upcoming[e]); });
        const V score = scores.score(own, pack).value;
        pack.set(scores.swept, score);
        max = larger(score, max);
      });
      maxima[r] = larger(part<0>(max), part<1>(max));
    }
  }

  FASTGAT_INLINE Row start(int64_t r) const { return {for_each_edge(Softmax<N>{maxima[r]}.shift()), V{}}; }
  template <class P>
  FASTGAT_INLINE Edges begin(Row& row, P pack) const {
    const V weight = exp(pack.get(swept) - row.shift);
    pack.advance(row.sum, row.sum + weight);
    const V scaled = heads.scaled(weight, pack);
    if (seldom(scales)) pack.set(swept, scaled);
    return {scaled};
  }
  FASTGAT_INLINE N end(const Row& row, int64_t r) const {
    const Softmax<N> softmax{maxima[r], narrowed(row.sum)};
    if (heads.tile.partial) {
      heads.partial(partial.max) = softmax.max;
      heads.partial(partial.sum) = softmax.sum;
      return N{} + 1;
    }
    const N inverse_sum = softmax.inverse_sum();
    if (scales) scales[r] = inverse_sum;
    if (this->shifts) {
      heads.set(this->shifts, heads.tile.first_row + r, part<0>(row.shift));
      heads.set(this->inverse_sums, heads.tile.first_row + r, inverse_sum);
    }
    return inverse_sum;
  }
  template <class W>
  FASTGAT_INLINE W finish(Place, W sum, W scale) const {
    return sum * scale;
  }
};

template <class T>
void forward_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  const Operands x{{}, job.problem.in.value, job.problem.width, job.result, job.partial.value, job.streams};
  for_heads<S>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    find_scores(job, heads, scratch, false);
    const Attend<S> op(job, heads, scratch);
    sweep<T>(op, x, scratch);
    const View& attr_sums = job.problem.projected.sums;
    if (attr_sums) EdgeAttr<S>::sums(job, heads, op.swept, tile.partial ? nullptr : op.scales, attr_sums);
  });
}

template <class T>
void forward_merge(const Job& job, const Hub& hub) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  for (int64_t head = 0; head < p.heads; ++head) {
    const Softmax<S> softmax = merge_softmax<S>(job, hub, head);
    if (p.stats) {
      S* stats = p.stats.row<S>(hub.sample, hub.row) + head;
      stats[0] = softmax.shift();
      stats[p.stats.head_stride] = softmax.inverse_sum();
    }
    T* out = job.result.row<T>(hub.sample, hub.row) + head * p.width;
    const auto factor = [&](const S* partial) { return partial[job.partial.max + head]; };
    merge_chunks<S>(hub, job.partial.value + head * p.width, p.width, out, factor);
    if (const int64_t features = p.projected.features) {
      S* sums = p.projected.sums.row<S>(hub.sample, hub.row) + head * features;
      merge_chunks<S>(hub, job.partial.attr + head * features, features, sums, factor);
    }
  }
}

template <class T>
void weights_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  using S = Sum<T>;
  using V = Wide<S>;
  for_heads<S>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const TargetScores<S> scores(job, heads, scratch);
    find_scores(job, heads, scratch, false);
    const auto attention = heads.column(job.result);
    for (int64_t r = 0; r < tile.rows; ++r) {
      const V own = scores.own(r), shift = scores.of_row(scores.shifts, r);
      const V inverse_sum = scores.of_row(scores.inverse_sums, r);
      heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
        const V weight = exp(scores.score(own, pack).value - shift) * inverse_sum;
        heads.set_edges(attention, pack, heads.scaled(weight, pack));
      });
    }
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
