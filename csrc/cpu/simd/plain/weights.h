// The weights of a tile's edges, for plain GAT.
#pragma once

#include "common/softmax.h"
#include "cpu/simd/heads.h"
#include "cpu/simd/plain/steps.h"

namespace fastgat::cpu::FASTGAT_ISA::plain {

// For each of a tile's edges, with dropout's factor: its weight, and that times the activation's slope.
struct Weights {
  float *plain, *sloped;

  FASTGAT_INLINE explicit Weights(const Scratch& scratch)
      : plain(static_cast<float*>(scratch.per_edge[0])), sloped(static_cast<float*>(scratch.per_edge[1])) {}
};

// What `Weigher::forward` finds for each of a tile's rows.
struct RowSums {
  N* shift;  // -inf without a finite score
  N *sum, *sloped_sum;

  FASTGAT_INLINE explicit RowSums(const Scratch& scratch)
      : shift(static_cast<N*>(scratch.per_row[0])),
        sum(static_cast<N*>(scratch.per_row[1])),
        sloped_sum(static_cast<N*>(scratch.per_row[2])) {}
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

// All that a source needs of a target.
enum Field { kScore, kShift, kInverseSum, kDelta, kFields };

// The records of one sample and vector of heads: `kFields * pitch` numbers for each target.
FASTGAT_INLINE float* records_of(const Job& job, int64_t sample, int64_t first_head) {
  return static_cast<float*>(job.targets) +
         (sample * job.pitch + first_head) * job.problem.by_dst.count * kFields;
}

template <int kPitch>
class Weigher {
 public:
  FASTGAT_INLINE Weigher(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch)
      : job_(job), heads_(heads), scratch_(scratch), weights_(scratch) {}

  // exp(score - shift) on a tile of targets.
  FASTGAT_INLINE void forward() const {
    const auto src = heads_.scores(job_.problem.in.src);
    const auto scores = [&](int64_t node) FASTGAT_LAMBDA { return src.data + node * src.stride; };
    if (kIsDirect<kPitch> && heads_.count == kPitch && !src.is_shared) {
      weigh_rows(neighbors<kPitch, 1>(heads_.tile, scratch_, scores,
                                      [](const float* at) FASTGAT_LAMBDA { return load<N>(at); }));
    } else {
      weigh_rows(neighbors<kPitch, 1>(heads_.tile, scratch_, scores, [&](float* at) FASTGAT_LAMBDA {
        return heads_.get({at, 0, src.is_shared}, 0);
      }));
    }
    drop();
  }

  // The softmax P on a tile of sources. `offsets` takes each run's sum of slope * P * delta.
  FASTGAT_INLINE void backward(const Runs& runs, N* offsets) const {
    const auto src = heads_.scores(job_.problem.in.src);
    const float* records = records_of(job_, heads_.tile.sample, heads_.first);
    const auto targets = neighbors<kPitch, kFields>(
        heads_.tile, scratch_, [&](int64_t node) FASTGAT_LAMBDA { return records + node * kFields * kPitch; },
        [](const float* at) FASTGAT_LAMBDA { return load<N>(at); });
    for (int64_t run = 0; run < runs.count; ++run) {
      const V own = own_scores(src, runs.row[run]);
      V offset{};
      const auto exponent = [&](const auto& target) FASTGAT_LAMBDA {
        return heads_.activation(own + target[kScore]) - target[kShift];
      };
      const auto take = [&](auto step, const auto& target, V weight) FASTGAT_LAMBDA {
        const V z = own + target[kScore], softmax = weight * target[kInverseSum];
        // The score of a target's only source has no gradient, where the sums would leave their rounding.
        const V sloped = softmax == 1 ? V{} : softmax * heads_.activation.slope(z);
        offset = step.own_lanes(fma(sloped, target[kDelta], offset), offset);
        put(step.e * kPitch, softmax, sloped);
      };
      for_exponentials<kPitch>(runs.ptr[run], runs.ptr[run + 1], targets, exponent, take);
      offsets[run] = total<kPitch>(offset);
    }
    drop();
  }

 private:
  // Wider limits spare more rows a second pass, but let less extreme values overflow or flush to zero.
  static constexpr float kLeastSum = 0x1p-16f, kLargestSum = 0x1p22f, kLargestScore = 64;

  // A shift of 0 needs no pass to find it. A head whose sum this leaves too large or too small is weighed
  // again, with its largest score as the shift.
  template <class Sources>
  FASTGAT_INLINE void weigh_rows(Sources sources) const {
    const auto dst = heads_.scores(job_.problem.in.dst);
    const RowSums rows(scratch_);
    for (int64_t r = 0; r < heads_.tile.rows; ++r) {
      const V own = own_scores(dst, r);
      const int64_t begin = heads_.tile.begin(r), end = heads_.tile.end(r);
      const auto weigh = [&](auto shifted) FASTGAT_LAMBDA {
        V sum{}, sloped_sum{};
        const auto exponent = [&](const auto& source)
                                  FASTGAT_LAMBDA { return shifted(heads_.activation(own + source[0])); };
        const auto take = [&](auto step, const auto& source, V weight) FASTGAT_LAMBDA {
          const V z = own + source[0];
          weight = step.own_lanes(weight, V{});
          const V sloped = weight * heads_.activation.slope(z);
          sum += weight, sloped_sum += sloped;
          put(step.e * kPitch, weight, sloped);
        };
        for_exponentials<kPitch>(begin, end, sources, exponent, take);
        rows.sloped_sum[r] = total<kPitch>(sloped_sum);
        return rows.sum[r] = total<kPitch>(sum);
      };
      const N sum = weigh([](V score) FASTGAT_LAMBDA { return smaller(splat<V>(kLargestScore), score); });
      const auto is_off = (sum < kLeastSum) | (sum > kLargestSum);
      rows.shift[r] = N{};
      if (__builtin_expect(!any(is_off), true)) continue;
      V max = Softmax<V>::empty().max;
      for_steps<kPitch, 1>(begin, end, [&](auto step, auto) FASTGAT_LAMBDA {
        max = larger(step.own_lanes(heads_.activation(own + sources(step)[0]), max), max);
      });
      rows.shift[r] = is_off ? fold<kPitch>(max, [](N a, N b) FASTGAT_LAMBDA { return larger(a, b); }) : N{};
      const V shift = for_each_edge(Softmax<N>{rows.shift[r]}.shift());
      weigh([&](V score) FASTGAT_LAMBDA { return score - shift; });
    }
  }

  // It may write past a row, so rows are put in order.
  FASTGAT_INLINE void put(int64_t at, V weight, V sloped) const {
    store(weights_.plain + at, weight), store(weights_.sloped + at, sloped);
  }

  FASTGAT_INLINE void drop() const {
    if (!heads_.has_dropout) return;
    const Tile& tile = heads_.tile;
    uint32_t* words = static_cast<uint32_t*>(scratch_.per_edge[2]);
    const int64_t edges = tile.begin(tile.rows);
    if (job_.problem.is_dense) {
      for (int64_t r = 0; r < tile.rows; ++r) {
        for (int64_t e = tile.begin(r); e < tile.end(r); ++e) words[e] = dropout_word(heads_.edge_id(r, e));
      }
    } else {
      for (int64_t e = 0; e < edges; ++e) words[e] = dropout_word(uint32_t(tile.edge[e]));
    }
    for (int64_t at = 0; at < edges * kPitch; at += kLanes<V>, words += kStepEdges<kPitch>) {
      const V kept = heads_.kept(rearranged<kPitch, kLanes<V>>(load<Vec<uint32_t, kLanes<V>>>(words)));
      put(at, load<V>(weights_.plain + at) * kept, load<V>(weights_.sloped + at) * kept);
    }
  }

  // Those of the tile's row r, for each edge of a step.
  FASTGAT_INLINE V own_scores(typename Heads<float, kPitch>::Column scores, int64_t r) const {
    const int64_t row = heads_.tile.first_row + r;
    __builtin_prefetch(scores.data + (row + 4) * scores.stride);
    const V lanes = for_each_edge(heads_.get(scores, row));
    return kIsDirect<kPitch> ? lanes : rearranged<1, kPitch>(lanes);
  }

  const Job& job_;
  const Heads<float, kPitch> heads_;
  const Scratch& scratch_;
  const Weights weights_;
};

// Not inlined, so that all dtypes share one copy.
template <int kPitch>
__attribute__((noinline)) void weigh_targets(const Job& job, const Heads<float, kPitch>& heads,
                                             const Scratch& scratch) {
  Weigher<kPitch>(job, heads, scratch).forward();
}
template <int kPitch>
__attribute__((noinline)) void weigh_sources(const Job& job, const Heads<float, kPitch>& heads,
                                             const Scratch& scratch, const Runs& runs, N* offsets) {
  Weigher<kPitch>(job, heads, scratch).backward(runs, offsets);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::plain
