// Weights and sums in one loop, for 8 heads of 8. Such a row is so short that the work around its edges
// counts, and its sums can share the registers with the exponential. Wider rows wait for memory, and gain
// nothing.
#pragma once

#include "cpu/simd/additive/dots.h"
#include "cpu/simd/additive/weights.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// Only AVX-512 has the registers.
template <class T, int kPitch>
constexpr bool kMayMerge = kIsDirect<kPitch> && kLanes<V> == 16 && std::is_same_v<T, float>;

FASTGAT_INLINE bool are_eights(const Job& job, const Heads<float>& heads) {
  return heads.count == Eights<float>::heads && job.problem.width == Eights<float>::width;
}

// What the two sinks below, which `Weigher` feeds, share. It adds in the same order as `sum_block`.
template <bool kSloped>
struct MergedSums {
  using Shape = Eights<float>;
  static constexpr int kSteps = 1;

  const Heads<float> heads;
  const Strided<const float> features;
  const int32_t* const upcoming;
  float* const kept;  // dropout's factors, times edge_weight
  const bool is_scaled;
  V sums[Shape::kRegisters], sloped_sums[Shape::kRegisters];

  FASTGAT_INLINE MergedSums(const Job& job, const Heads<float>& heads, const Scratch& scratch,
                            const View& view)
      : heads(heads),
        features(rows_of<const float>(view, heads.tile.sample, 0, heads.first * Shape::width)),
        upcoming(heads.tile.upcoming(kMaxPrefetchEdges)),
        kept(Weights(scratch).unsloped),
        is_scaled(heads.has_dropout || job.problem.in.edge_weight) {
    for_factors(job, heads, scratch,
                [&](int64_t at, V factors) FASTGAT_LAMBDA { store(kept + at, factors); });
  }

  template <class F>
  static FASTGAT_INLINE void for_places(F f) {
    Shape::for_heads([&](int64_t head) FASTGAT_LAMBDA {
      Shape::for_vectors(head, [&](Place at, auto) FASTGAT_LAMBDA { f(at); });
    });
  }
  static FASTGAT_INLINE void prefetch(const float* row) {
    unroll<Shape::heads * Shape::width / 16>([&](auto line)
                                                 FASTGAT_LAMBDA { __builtin_prefetch(row + 16 * line); });
  }
  static FASTGAT_INLINE void prepare(Strided<float> results, int64_t r) {
    if (!results.streams) prefetch(results[r]);
  }
  template <class F>
  static FASTGAT_INLINE void write(Strided<float> results, int64_t r, F f) {
    for_places([&](Place at) FASTGAT_LAMBDA { store(results[r] + at.column, f(at), results.streams); });
  }
  static FASTGAT_INLINE void clear(V* vectors) {
    for_places([&](Place at) FASTGAT_LAMBDA { vectors[at.index] = V{}; });
  }

  template <int kPitch, bool kIsFull>
  FASTGAT_INLINE void add(Step<kPitch, kIsFull> step, V weight, V sloped) {
    if (__builtin_expect(is_scaled, false)) {
      const V factors = load<V>(kept + step.e * kPitch);
      weight *= factors, sloped *= factors;
    }
    Shape::Factors weights, sloped_weights;
    weights = weight;
    if constexpr (kSloped) sloped_weights = sloped;
    unroll<kIsFull ? kPackEdges : 1>([&](auto i) FASTGAT_LAMBDA {
      const float *other = features[heads.tile.neighbor[step.e + i]], *ahead = features[upcoming[step.e + i]];
      asm("" : "+r"(other), "+r"(ahead));  // or each vector gets a base address of its own
      prefetch(ahead);
      for_places([&](Place at) FASTGAT_LAMBDA {
        const V lanes = load<V>(other + at.column);
        sums[at.index] = fma(weights(i, at.head), lanes, sums[at.index]);
        if constexpr (kSloped)
          sloped_sums[at.index] = fma(sloped_weights(i, at.head), lanes, sloped_sums[at.index]);
      });
    });
  }
};

template <bool kSloped>
struct MergedTargets : MergedSums<kSloped> {
  using Base = MergedSums<kSloped>;
  using Base::clear, Base::prepare, Base::sloped_sums, Base::sums, Base::write;
  const Strided<float> result;
  const Found found;

  FASTGAT_INLINE void start(int64_t r) {
    if (result) prepare(result, r + 1);
    if constexpr (kSloped) prepare(found.raw, r + 1), prepare(found.centred, r + 1);
    clear(sums), clear(sloped_sums);
  }
  FASTGAT_INLINE void finish(int64_t r, RowSums row) const {
    const RowFactors factors = found.note(this->heads, r, row);
    typename Base::Shape::Factors scale, centre;
    scale = for_each_edge(factors.scale), centre = for_each_edge(factors.centre);
    const auto mean = [&](Place at) FASTGAT_LAMBDA { return sums[at.index] * scale(0, at.head); };
    if (result) write(result, r, mean);
    if constexpr (kSloped) {
      write(found.raw, r, mean);
      write(found.centred, r, [&](Place at) FASTGAT_LAMBDA {
        return (sloped_sums[at.index] - sums[at.index] * centre(0, at.head)) * scale(0, at.head);
      });
    }
  }
};

struct MergedSources : MergedSums<true> {
  const Runs& runs;
  const Strided<const float> value;
  const Strided<float> d_value, d_src, doubts;
  SourceScore score;

  FASTGAT_INLINE void start(int64_t run) {
    const int64_t r = runs.row[run];
    clear(sloped_sums);
    if (runs.ptr[run] > heads.tile.begin(r)) return;
    prefetch(value[r + 2]), prepare(d_value, r + 1);
    clear(sums), score = SourceScore{};
  }
  FASTGAT_INLINE void finish(int64_t run, N offset) {
    const int64_t r = runs.row[run];
    score.add_run(fixed_dots<Shape>(value[r], [&](Place at) FASTGAT_LAMBDA { return sloped_sums[at.index]; }),
                  offset);
    if (runs.ptr[run + 1] < heads.tile.end(r)) return;
    write(d_value, r, [&](Place at) FASTGAT_LAMBDA { return sums[at.index]; });
    store(d_src[r],
          // A node without edges may hold NaN.
          heads.tile.begin(r) < heads.tile.end(r) ? score.gradient : N{});
    store(doubts[r], score.doubt);
  }
};

// Forward on a tile of whole rows, not on a hub's chunk. `found` has sums exactly if kSloped.
template <bool kSloped, bool kHasTerms>
__attribute__((noinline)) void attend_merged(const Job& job, const Heads<float>& heads,
                                             const Scratch& scratch, Strided<float> result,
                                             const Found& found) {
  MergedTargets<kSloped> sink{{job, heads, scratch, job.problem.in.value}, result, found};
  const Weigher<kLanes<N>, kHasTerms> weigher(job, heads, scratch);
  weigher.template forward<true>(sink);
}

template <bool kHasTerms>
__attribute__((noinline)) void sources_merged(const Job& job, const Heads<float>& heads,
                                              const Scratch& scratch, const Runs& runs) {
  const Tile& tile = heads.tile;
  const int64_t column = heads.first * job.problem.width;
  const auto gradient = [&](const View& view, int64_t partial_offset, int64_t first) {
    if (tile.partial) return Strided<float>{static_cast<float*>(tile.partial) + partial_offset + first};
    return rows_of<float>(view, tile.sample, tile.first_row, first, job.streams);
  };
  MergedSources sink{{job, heads, scratch, job.grads.out},
                     runs,
                     rows_of<const float>(job.problem.in.value, tile.sample, tile.first_row, column),
                     gradient(job.grads.in.value, job.partial.value, column),
                     gradient(job.grads.in.src, job.partial.d_score, heads.first),
                     gradient(job.doubts, job.partial.doubt, heads.first)};
  Weigher<kLanes<N>, kHasTerms>(job, heads, scratch).backward(runs, sink);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
