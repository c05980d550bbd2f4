// The operations of a sweep that compute a score with channels, and its gradients, from the score's policy.
#include "cpu/simd/sparse/channels.h"

#include "cpu/simd/sparse/edge_terms.h"
#include "cpu/simd/sparse/sweep.h"

namespace fastgat::cpu::FASTGAT_ISA {

namespace {

// The base of `FindScores` and `FindGradients`. kTerm says that there is an edge_term, and kTargets that the
// tile's rows are targets.
template <class T, class Score, bool kTerm, bool kTargets, bool kSums>
struct ChannelOperation : Operation<kSums, !kSums> {
  using S = Sum<T>;
  static constexpr bool kReadsOwn = true, kIsRare = kTerm && !std::is_same_v<T, float>;
  struct Edges {
    Wide<S> weight;
    int64_t terms[kPackEdges];  // where each edge's terms lie in scratch
  };

  const Heads<S> heads;
  Narrow<S>* const scores;  // for each edge of the tile: its score, or that score's gradient
  const int64_t offset;     // of these heads' features
  const int64_t columns;
  const S* const att;
  const ScoreConstants<S> numbers;
  S *const terms, *const d_terms;

  FASTGAT_INLINE ChannelOperation(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : heads(heads),
        scores(static_cast<Narrow<S>*>(scratch.weights)),
        offset(heads.first * job.problem.channels),
        columns(heads.count * job.problem.channels),
        att(Score::kHasAtt ? job.problem.in.att.template row<S>(0, 0) + offset : nullptr),
        numbers(ScoreConstants<S>::template of<S>(job.problem)),
        terms(static_cast<S*>(scratch.edge_terms)),
        d_terms(static_cast<S*>(scratch.d_edge_terms)) {}

  FASTGAT_INLINE int start(int64_t) const { return 0; }
  template <int kCount>
  FASTGAT_INLINE Edges begin(int, Pack<S, kCount> pack) const {
    Edges edges{};
    if constexpr (kSums) edges.weight = pack.get(scores);
    for (int i = 0; kTerm && i < kCount; ++i) edges.terms[i] = (pack.first + i) * columns;
    return edges;
  }
  FASTGAT_INLINE Narrow<S> end(int, int64_t) const { return Narrow<S>{}; }

  // The policy's arguments, for a vector of features.
  template <class V>
  FASTGAT_INLINE ScoreConstants<V> constants() const {
    return {{splat<V>(numbers.activation.above), splat<V>(numbers.activation.below)},
            splat<V>(numbers.scale)};
  }
  template <class V>
  FASTGAT_INLINE Channel<V> channel(const Edges& edges, int i, Place at, V own, V other) const {
    const V dst = kTargets ? own : other, src = kTargets ? other : own;
    return kTerm ? Channel<V>(dst, src, load<V>(terms + edges.terms[i] + at.column)) : Channel<V>(dst, src);
  }
  template <class V>
  FASTGAT_INLINE V att_at(Place at) const {
    return Score::kHasAtt ? load<V>(att + at.column) : V{};
  }
  template <class V>
  FASTGAT_INLINE V factor(Place at) const {
    return Score::factor(constants<V>(), att_at<V>(at));
  }
};

template <class T, class Score, bool kTerm, bool kTargets>
struct FindScores : ChannelOperation<T, Score, kTerm, kTargets, false> {
  using Base = ChannelOperation<T, Score, kTerm, kTargets, false>;
  using Base::Base;
  using typename Base::Edges;

  template <class V>
  FASTGAT_INLINE void step(const Edges& edges, int i, Place at, V own, V other, V, V&, V&, V& dot) const {
    const auto [left, right] = Score::summand(
        this->template constants<V>(), this->channel(edges, i, at, own, other), this->template att_at<V>(at));
    dot = fma(left, right, dot);
  }
  template <class P>
  FASTGAT_INLINE void take(int, const Edges&, P pack, Wide<Sum<T>> dots) const {
    pack.set(this->scores, Score::scaled(this->heads.constants, dots));
  }
};

// The weights are the scores' gradients. That of a row's own features is the policy's `factor` times the sum
// of weight * by_dst, or of weight * by_src. The pass over targets takes that of att edge by edge, because
// the parts of z may be large and cancel.
template <class T, class Score, bool kTerm, bool kTargets>
struct FindGradients : ChannelOperation<T, Score, kTerm, kTargets, true> {
  using Base = ChannelOperation<T, Score, kTerm, kTargets, true>;
  using Base::Base;
  using typename Base::Edges;
  using Weights = Wide<Sum<T>>;
  static constexpr bool kTotals = Score::kHasAtt && kTargets;
  // Without an activation the summands are products with features, whose long sums round the most.
  static constexpr bool kSumsInRuns = !Score::kIsActivated && !kTotals;
  // An activation has only two slopes. Unless z itself is needed, the loop then adds up just the weights at
  // which z > 0, and the sum of all weights gives the rest.
  static constexpr bool kSplitsWeights = Score::kIsActivated && !kTerm && !kTotals;

  FASTGAT_INLINE Weights start(int64_t) const { return Weights{}; }
  template <class P>
  FASTGAT_INLINE Edges begin(Weights& all, P pack) const {
    const Edges edges = Base::begin(0, pack);
    if constexpr (kSplitsWeights) pack.advance(all, all + edges.weight);
    return edges;
  }
  template <class V>
  FASTGAT_INLINE void step(const Edges& edges, int i, Place at, V own, V other, V weight, V& sum, V& total,
                           V&) const {
    const auto k = this->template constants<V>();
    const Channel<V> channel = this->channel(edges, i, at, own, other);
    if constexpr (kSplitsWeights) {
      sum = add_where_greater(other, -own, sum, weight);
    } else if constexpr (Score::kIsActivated) {
      const V sloped = Score::times_slope(k, channel, weight);
      sum += sloped;
      if constexpr (kTotals) total = fma(sloped, channel.z, total);
      if constexpr (kTargets && kTerm)
        store(this->d_terms + edges.terms[i] + at.column, sloped * this->template factor<V>(at));
    } else {
      sum = fma(weight, kTargets ? Score::by_dst(k, channel) : Score::by_src(k, channel), sum);
      if constexpr (kTotals) total = fma(weight * Score::by_src(k, channel), channel.z, total);
    }
  }
  FASTGAT_INLINE Narrow<Sum<T>> end(Weights all, int64_t) const {
    return narrowed(all) * this->numbers.activation.below;
  }
  template <class V>
  FASTGAT_INLINE V finish(Place at, V sum, V all_below) const {
    const auto [above, below] = this->numbers.activation;
    if constexpr (kSplitsWeights) sum = fma(splat<V>(above - below), sum, all_below);
    return sum * this->template factor<V>(at);
  }
};

// Calls f(storage type, policy, whether there is an edge_term, whether the rows are targets), the last two as
// constants.
template <class F>
FASTGAT_INLINE void with_variant(const Job& job, bool by_src, F f) {
  const Problem& p = job.problem;
  with_score(p, [&](auto score) {
    using Score = decltype(score);
    static_assert(Score::kHasChannels || std::is_same_v<Score, ScalarScore>, "see heads.h");
    if constexpr (Score::kHasChannels) {
      const auto with_rows = [&](auto has_term) {
        with_dtype(p.dtype, [&](auto stored) {
          by_src ? f(stored, score, has_term, std::false_type{})
                 : f(stored, score, has_term, std::true_type{});
        });
      };
      if constexpr (Score::kIsActivated) {
        if (p.in.edge_term || job.key.features) return with_rows(std::true_type{});
      }
      with_rows(std::false_type{});
    }
  });
}

FASTGAT_INLINE Operands operands(const Job& job, bool by_src) {
  const Inputs &in = job.problem.in, &grads = job.grads.in;
  return {by_src ? in.src : in.dst,       by_src ? in.dst : in.src, job.problem.channels,
          by_src ? grads.src : grads.dst, job.partial.features,     job.streams};
}

}  // namespace

void sweep_scores(const Job& job, const Tile& tile, int64_t first_head, const Scratch& scratch, bool by_src) {
  with_variant(job, by_src, [&](auto stored, auto score, auto has_term, auto are_targets) {
    using T = decltype(stored);
    using Score = decltype(score);
    using Op = FindScores<T, Score, has_term, are_targets || Score::kIsSymmetric>;
    const Op op(job, {job, tile, first_head, by_src}, scratch);
    if constexpr (has_term) EdgeTerms<T>(job, op.heads, scratch).find();
    sweep<T>(op, operands(job, by_src), scratch);
  });
}

void sweep_gradients(const Job& job, const Tile& tile, int64_t first_head, const Scratch& scratch,
                     bool by_src) {
  with_variant(job, by_src, [&](auto stored, auto score, auto has_term, auto are_targets) {
    using T = decltype(stored);
    using Score = decltype(score);
    constexpr bool kPassesAreAlike = Score::kIsSymmetric && !Score::kHasAtt && !has_term;
    using Op = FindGradients<T, Score, has_term, are_targets || kPassesAreAlike>;
    const Op op(job, {job, tile, first_head, by_src}, scratch);
    sweep<T>(op, operands(job, by_src), scratch);
    if constexpr (has_term && are_targets) EdgeTerms<T>(job, op.heads, scratch).pass_back();
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
