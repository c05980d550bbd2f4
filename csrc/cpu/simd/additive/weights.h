// The weights of a tile's edges, on GAT's fast path.
#pragma once

#include "cpu/simd/additive/rows.h"
#include "cpu/simd/additive/terms.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// A softmax weight of at least this is the target's whole attention: x times its rounded inverse is 1 or
// this.
constexpr float kWhole = 1 - 0x1p-24f;

// For each of a tile's edges, with dropout's factor and edge_weight: its weight, and that times the
// activation's slope. The pass over targets takes the slopes as 1 above the bend and 0 below, and `record`
// makes up for it.
struct Weights {
  float *unsloped, *sloped;

  FASTGAT_INLINE explicit Weights(const Scratch& scratch)
      : unsloped(static_cast<float*>(scratch.weights)), sloped(static_cast<float*>(scratch.slopes)) {}
};

// A tile's rows, cut into runs of edges. A source's score gradient is the difference of two sums, which would
// show the rounding of a long chain of additions, so each run takes its own difference.
struct Runs {
  int64_t count = 0;
  int32_t ptr[kMaxRuns + 1], row[kMaxRuns];  // slots from the tile's first edge, and rows from its first row

  FASTGAT_INLINE explicit Runs(const Tile& tile) {
    ptr[0] = 0;
    for (int64_t r = 0; r < tile.rows; ++r) {
      do {
        row[count] = r, ptr[count + 1] = std::min(ptr[count] + kRunEdges, tile.end(r));
      } while (ptr[++count] < tile.end(r));
    }
  }
};

// Finds weights row by row, and hands them to a sink:
//
//   kSteps                         how many steps it has registers for
//   start(r)                       before the edges of row or run r, and again if they are weighed again
//   add(step, weight, sloped)      for each step, without dropout's factor and edge_weight
//   finish(r, sums)                after them, with forward's `RowSums` or backward's offset
//
// With kHasTerms, it reads the tile's `Terms`, and backward leaves the `TermFactors`.
template <int kPitch, bool kHasTerms = false>
class Weigher {
 public:
  FASTGAT_INLINE Weigher(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch)
      : job_(job), heads_(heads), scratch_(scratch), terms_(job, scratch) {}

  // exp(score - shift) on a tile of targets. With kIsWhole, the sources' scores fill whole vectors.
  template <bool kIsWhole, class Sink>
  FASTGAT_INLINE void forward(Sink& sink) const {
    const auto src = heads_.scores(job_.problem.in.src);
    const auto scores = [&](int64_t node) FASTGAT_LAMBDA { return src.data + node * src.stride; };
    weigh_rows(sink, neighbors<kPitch, 1>(heads_.tile, scratch_, scores, [&](float* at) FASTGAT_LAMBDA {
                 return kIsWhole ? load<N>(at) : heads_.get({at, 0, src.is_shared}, 0);
               }));
  }

  // The softmax P on a tile of sources. A run's offset is its sum of slope * P * delta.
  template <class Sink>
  FASTGAT_INLINE void backward(const Runs& runs, Sink& sink) const {
    const auto src = heads_.scores(job_.problem.in.src);
    const float* records = records_of(job_, heads_.tile.sample, heads_.first);
    const auto targets = neighbors<kPitch, kFields>(
        heads_.tile, scratch_, [&](int64_t node) FASTGAT_LAMBDA { return records + node * kFields * kPitch; },
        [](const float* at) FASTGAT_LAMBDA { return load<N>(at); });
    const TermFactors factors(scratch_);
    for (int64_t run = 0; run < runs.count; ++run) {
      const V own = own_scores(src, runs.row[run]);
      V offset{};
      const auto exponent = [&](auto step, const auto& target) FASTGAT_LAMBDA {
        return score_of(step, own + target[kScore]) - target[kShift];
      };
      const auto take = [&](auto step, const auto& target, V weight) FASTGAT_LAMBDA {
        const V slope = heads_.constants.activation.slope(z_of(step, own + target[kScore]));
        const V softmax = weight * target[kInverseSum];
        // The score of a source with all of a target's attention has no gradient, where the sums would leave
        // their rounding.
        const V sloped = softmax >= kWhole ? V{} : softmax * slope;
        offset = step.own_lanes(fma(sloped, target[kDelta], offset), offset);
        sink.add(step, softmax, sloped);
        if constexpr (kHasTerms) {
          const int64_t at = step.e * kPitch;
          store(factors.softmax + at, softmax), store(factors.delta + at, target[kDelta]);
          store(factors.slope + at, slope);
        }
      };
      sink.start(run);
      for_exponentials<kPitch, Sink::kSteps>(runs.ptr[run], runs.ptr[run + 1], targets, exponent, take);
      sink.finish(run, total<kPitch>(offset));
    }
  }

 private:
  // The range in which `weigh_rows` trusts an unshifted sum. Wider limits spare more rows a second pass, but
  // let less extreme values overflow or flush to zero.
  static constexpr float kLeastSum = 0x1p-16f, kLargestSum = 0x1p22f, kLargestScore = 64;

  // An edge's z, from the sum of its nodes' scores, and its score.
  template <class S>
  FASTGAT_INLINE V z_of(S step, V of_nodes) const {
    return kHasTerms && terms_.score ? of_nodes + load<V>(terms_.score + step.e * kPitch) : of_nodes;
  }
  template <class S>
  FASTGAT_INLINE V score_of(S step, V of_nodes) const {
    const V activated = heads_.constants.activation(z_of(step, of_nodes));
    return kHasTerms && terms_.bias ? activated + load<V>(terms_.bias + step.e * kPitch) : activated;
  }

  // A shift of 0 needs no pass to find it. A head whose sum this leaves too large or too small is weighed
  // again, with its largest score as the shift.
  template <class Sink, class Sources>
  FASTGAT_INLINE void weigh_rows(Sink& sink, Sources sources) const {
    const auto dst = heads_.scores(job_.problem.in.dst);
    for (int64_t r = 0; r < heads_.tile.rows; ++r) {
      const V own = own_scores(dst, r);
      const int64_t begin = heads_.tile.begin(r), end = heads_.tile.end(r);
      RowSums row{};
      const auto weigh = [&](auto shifted) FASTGAT_LAMBDA {
        V sum{}, sloped_sum{};
        const auto exponent = [&](auto step, const auto& source)
                                  FASTGAT_LAMBDA { return shifted(score_of(step, own + source[0])); };
        const auto take = [&](auto step, const auto& source, V weight) FASTGAT_LAMBDA {
          const V z = z_of(step, own + source[0]);
          weight = step.own_lanes(weight, V{});
          const V sloped = z > 0 ? weight : V{};
          sum += weight, sloped_sum += sloped;
          sink.add(step, weight, sloped);
        };
        sink.start(r);
        for_exponentials<kPitch, Sink::kSteps>(begin, end, sources, exponent, take);
        row.sum = total<kPitch>(sum), row.sloped_sum = total<kPitch>(sloped_sum);
      };
      weigh([](V score) FASTGAT_LAMBDA { return smaller(splat<V>(kLargestScore), score); });
      const auto is_off = (row.sum < kLeastSum) | (row.sum > kLargestSum);
      if (__builtin_expect(any(is_off), false)) {
        V max = Softmax<V>::empty().max;
        for_steps<kPitch, 1>(begin, end, [&](auto step, auto) FASTGAT_LAMBDA {
          max = larger(step.own_lanes(score_of(step, own + sources(step)[0]), max), max);
        });
        row.shift = is_off ? fold<kPitch>(max, [](N a, N b) FASTGAT_LAMBDA { return larger(a, b); }) : N{};
        const V shift = for_each_edge(Softmax<N>{row.shift}.shift());
        weigh([&](V score) FASTGAT_LAMBDA { return score - shift; });
      }
      sink.finish(r, row);
    }
  }

  // The scores of the tile's row r, repeated for each edge of a step.
  FASTGAT_INLINE V own_scores(typename Heads<float, kPitch>::Column scores, int64_t r) const {
    const int64_t row = heads_.tile.first_row + r;
    __builtin_prefetch(scores.data + (row + 4) * scores.stride);
    const V lanes = for_each_edge(heads_.get(scores, row));
    return kIsDirect<kPitch> ? lanes : rearranged<1, kPitch>(lanes);
  }

  const Job& job_;
  const Heads<float, kPitch> heads_;
  const Scratch& scratch_;
  const Terms terms_;
};

// A sink that leaves a tile's weights in scratch, and passes what ends a row on to `finish`.
template <int kPitch, class Finish>
struct Stored {
  static constexpr int kSteps = kIsDirect<kPitch> ? 2 : 1;
  Weights weights;
  Finish finish;

  FASTGAT_INLINE void start(int64_t) const {}
  // The stores may run past a row's last edge, so the rows must come in order.
  template <class Step>
  FASTGAT_INLINE void add(Step step, V weight, V sloped) const {
    store(weights.unsloped + step.e * kPitch, weight), store(weights.sloped + step.e * kPitch, sloped);
  }
};

// Calls f(place among the weights, dropout's factors) on each vector of a tile's edges, if there is dropout.
template <int kPitch, class F>
FASTGAT_INLINE void for_kept(const Job& job, const Heads<float, kPitch> heads, const Scratch& scratch, F f) {
  if (!heads.has_dropout) return;
  const Tile& tile = heads.tile;
  uint32_t* words = static_cast<uint32_t*>(scratch.dropout_words);
  const int64_t edges = tile.begin(tile.rows);
  if (job.problem.is_dense) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      for (int64_t e = tile.begin(r); e < tile.end(r); ++e) words[e] = dropout_word(heads.edge_id(r, e));
    }
  } else {
    for (int64_t e = 0; e < edges; ++e) words[e] = dropout_word(uint32_t(tile.edge[e]));
  }
  for (int64_t at = 0; at < edges * kPitch; at += kLanes<V>, words += kStepEdges<kPitch>) {
    f(at, heads.kept(rearranged<kPitch, kLanes<V>>(load<Vec<uint32_t, kLanes<V>>>(words))));
  }
}

// As `for_kept`, with the product of dropout's factors and edge_weight, if there is either.
template <int kPitch, class F>
FASTGAT_INLINE void for_factors(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch,
                                F f) {
  const float* weight = Terms(job, scratch).weight;
  for_kept(job, heads, scratch,
           [&](int64_t at, V kept) FASTGAT_LAMBDA { f(at, weight ? kept * load<V>(weight + at) : kept); });
  if (heads.has_dropout || !weight) return;
  for (int64_t at = 0, end = heads.tile.begin(heads.tile.rows) * kPitch; at < end; at += kLanes<V>)
    f(at, load<V>(weight + at));
}

template <int kPitch>
FASTGAT_INLINE void scale(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch) {
  for_factors(job, heads, scratch, [weights = Weights(scratch)](int64_t at, V factor) FASTGAT_LAMBDA {
    store(weights.unsloped + at, load<V>(weights.unsloped + at) * factor);
    store(weights.sloped + at, load<V>(weights.sloped + at) * factor);
  });
}

template <int kPitch>
FASTGAT_INLINE bool has_whole_scores(const Job& job, const Heads<float, kPitch>& heads) {
  return kIsDirect<kPitch> && heads.count == kPitch && !heads.scores(job.problem.in.src).is_shared;
}

// Not inlined, so that all dtypes share one copy.
template <int kPitch>
__attribute__((noinline)) void weigh_targets(const Job& job, const Heads<float, kPitch>& heads,
                                             const Scratch& scratch, RowSums* rows) {
  const auto finish = [=](int64_t r, RowSums row) FASTGAT_LAMBDA { rows[r] = row; };
  const Stored<kPitch, decltype(finish)> sink{Weights(scratch), finish};
  if (Terms(job, scratch).change_scores()) {
    Weigher<kPitch, true>(job, heads, scratch).template forward<false>(sink);
  } else if (has_whole_scores(job, heads)) {
    Weigher<kPitch>(job, heads, scratch).template forward<true>(sink);
  } else {
    Weigher<kPitch>(job, heads, scratch).template forward<false>(sink);
  }
  scale(job, heads, scratch);
}
template <int kPitch>
__attribute__((noinline)) void weigh_sources(const Job& job, const Heads<float, kPitch>& heads,
                                             const Scratch& scratch, const Runs& runs, N* offsets) {
  const auto finish = [=](int64_t run, N offset) FASTGAT_LAMBDA { offsets[run] = offset; };
  const Stored<kPitch, decltype(finish)> sink{Weights(scratch), finish};
  if (backward_has_terms(job, scratch)) {
    Weigher<kPitch, true>(job, heads, scratch).backward(runs, sink);
  } else {
    Weigher<kPitch>(job, heads, scratch).backward(runs, sink);
  }
  scale(job, heads, scratch);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
